#include "csrc/sparse/edge_scores_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_edge_scores(const TestPattern& pattern, int64_t heads, Dtype dtype, bool has_u = true,
                         bool has_v = true) {
  const Array u = Array::random(dtype, pattern.flat_rows() * heads);
  const Array v = Array::random(dtype, pattern.flat_columns() * heads);
  Array out(dtype, pattern.nnz * heads);
  expect_same(EdgeScoresArgs{pattern.view(), heads, dtype, has_u ? u.data() : nullptr,
                             has_v ? v.data() : nullptr, out.data()},
              {{out}});
}

TEST(EdgeScores, Thresholds) {
  compare_edge_scores(TestPattern(among(900, 1, threshold_lengths(1))), 1, Dtype::Float32);
  compare_edge_scores(TestPattern(threshold_lengths(32), Dtype::Int64, 2), 33, Dtype::Float32);
  compare_edge_scores(TestPattern({0, 0}), 1, Dtype::Float32);
}

TEST(EdgeScores, SplitRows) {
  compare_edge_scores(TestPattern(split_lengths()), 2, Dtype::Float32);
}

TEST(EdgeScores, Dtypes) {
  const TestPattern pattern(mixed_lengths(), Dtype::Int32, 3);
  for (const Dtype dtype : kAllDtypes) {
    compare_edge_scores(pattern, 3, dtype);
    compare_edge_scores(pattern, 1, dtype, false, true);
    compare_edge_scores(pattern, 1, dtype, true, false);
  }
}

}  // namespace
}  // namespace sparseloom::testing
