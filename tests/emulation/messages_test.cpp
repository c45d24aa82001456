#include "csrc/sparse/messages_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

enum class Edges { None, Wide, Projected };

void compare_messages(const TestPattern& pattern, int64_t heads, int64_t dim, Edges kind,
                      Dtype dtype = Dtype::Float32) {
  SCOPED_TRACE(::testing::Message() << "heads " << heads << ", dim " << dim);
  const int64_t width = heads * dim;
  const int64_t edge_dim = kind == Edges::Projected ? 5 : width;
  const Array weights = Array::random(dtype, pattern.nnz * heads);
  const Array y = Array::random(dtype, pattern.flat_rows() * width);
  const Array sources = Array::random(dtype, pattern.flat_columns() * width);
  const Array targets = Array::random(dtype, y.size());
  const Array edges = Array::random(dtype, pattern.nnz * edge_dim);
  const Array projection = Array::random(dtype, edge_dim * width);
  const Array edge_rows = random_permutation(pattern.nnz);
  const bool is_plain = kind == Edges::None;
  MessageInputs inputs{.walk = pattern.view(),
                       .heads = heads,
                       .dim = dim,
                       .edge_dim = edge_dim,
                       .dtype = dtype,
                       .slope = 0.25,
                       .weights = is_plain ? nullptr : weights.data(),
                       .y = y.data(),
                       .sources = sources.data(),
                       .targets = is_plain ? nullptr : targets.data(),
                       .edges = is_plain ? nullptr : edges.data(),
                       .edge_rows = kind == Edges::Wide ? edge_rows.indices() : Indices{},
                       .projection = kind == Edges::Projected ? projection.data() : nullptr};
  const TestTranspose transpose(pattern);
  Array by_row(dtype, y.size()), extremes(dtype, y.size()), ties(dtype, y.size());
  Array sums(dtype, y.size());
  Array by_column(dtype, sources.size()), scores(dtype, weights.size());
  const int64_t first = pattern.nnz / 3;
  Array by_entry(dtype, (pattern.nnz - first) * width);
  const Array out_rows = random_permutation(pattern.nnz - first);

  expect_same(MessageSumsArgs{inputs, by_row.data()}, {{by_row, 100}});
  for (const bool is_minimum : {true, false}) {
    expect_same(MessageExtremesArgs{inputs, is_minimum, extremes.data(), ties.data()},
                {{extremes}, {ties}});
  }
  for (const void* mask : {static_cast<void*>(nullptr), extremes.data()}) {
    inputs.extremes = mask;
    inputs.is_y_shared = is_plain && mask == nullptr;
    MessageInputs along_columns = inputs;
    along_columns.walk = transpose.pattern.view();
    along_columns.order = transpose.order.indices();
    expect_same(MessageScoresArgs{inputs, scores.data()}, {{scores, 4}});
    expect_same(MessageSumsArgs{inputs, sums.data(), by_row.data()}, {{sums, 100}, {by_row, 100}});
    expect_same(MessageSumsArgs{along_columns, nullptr, by_column.data()}, {{by_column, 10}});
    expect_same(EdgeGradientsArgs{inputs, first, pattern.nnz - first,
                                  is_plain ? Indices{} : out_rows.indices(), by_entry.data()},
                {{by_entry}});
  }
}

TEST(Messages, Thresholds) {
  compare_messages(TestPattern(among(300, 1, threshold_lengths(1))), 1, 1, Edges::None);
  compare_messages(TestPattern(threshold_lengths(4), Dtype::Int64, 2), 2, 2, Edges::Wide);
}

TEST(Messages, FeaturesAroundEachWidth) {
  const TestPattern pattern({3, 0, 9, 1, 17, 4}, Dtype::Int32, 2);
  for (const int64_t dim : {1, 7, 8, 9, 31, 32, 33, 130}) {
    for (const Edges kind : {Edges::None, Edges::Wide, Edges::Projected}) {
      compare_messages(pattern, dim < 10 ? 3 : 1, dim, kind);
    }
  }
}

TEST(Messages, SplitRows) {
  const TestPattern pattern(split_lengths());
  const Array sources = Array::random(Dtype::Float64, pattern.columns);
  const MessageInputs inputs{.walk = pattern.view(),
                             .heads = 1,
                             .dim = 1,
                             .dtype = Dtype::Float64,
                             .sources = sources.data()};  // A slope of 0 makes many ties.
  Array out(Dtype::Float64, pattern.rows), ties(Dtype::Float64, pattern.rows);
  expect_same(MessageSumsArgs{inputs, out.data()}, {{out, 1e5}});
  expect_same(MessageExtremesArgs{inputs, true, out.data(), ties.data()}, {{out}, {ties}});
}

TEST(Messages, Empty) { compare_messages(TestPattern({0, 0}), 1, 4, Edges::None); }

}  // namespace
}  // namespace sparseloom::testing
