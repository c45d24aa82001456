#include "csrc/sparse/cuda/long_rows.cuh"
#include "csrc/sparse/sum_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_sum(const TestPattern& pattern, int64_t heads, Dtype dtype) {
  const Array values = Array::random(dtype, pattern.nnz * heads);
  const Array order = random_permutation(pattern.nnz);
  for (const Indices places : {Indices{}, order.indices()}) {
    Array out(dtype, pattern.rows * heads);
    expect_same(SumArgs{pattern.crow.indices(), places, pattern.rows, pattern.nnz, heads, dtype,
                        values.data(), out.data()},
                {{out, 4}});
  }
}

TEST(Sum, Thresholds) {
  compare_sum(TestPattern(among(900, 1, threshold_lengths(1))), 1, Dtype::Float32);
  compare_sum(TestPattern(threshold_lengths(4)), 3, Dtype::Float32);
  compare_sum(TestPattern(threshold_lengths(32)), 33, Dtype::Float32);
}

TEST(Sum, SplitRows) {
  compare_sum(TestPattern(split_lengths()), 2, Dtype::Float64);
  // More parts than a block has slices, in two tiles.
  compare_sum(TestPattern({16 * cuda::kLeastPartLength + 1}), 33, Dtype::Int8);
}

TEST(Sum, Dtypes) {
  for (const Dtype dtype : kAllDtypes) {
    compare_sum(TestPattern(mixed_lengths(), Dtype::Int64), 2, dtype);
  }
}

TEST(Sum, Empty) {
  compare_sum(TestPattern(Integers{}), 1, Dtype::Float32);
  compare_sum(TestPattern({0, 0}), 2, Dtype::Float32);
}

}  // namespace
}  // namespace sparseloom::testing
