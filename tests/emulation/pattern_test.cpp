#include "faults.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_pattern(const TestPattern& pattern) {
  Array rows(Dtype::Int64, pattern.nnz);
  expect_same(
      EntryRowsArgs{pattern.crow.indices(), pattern.flat_rows(), pattern.nnz, rows.as<int64_t>()},
      {{rows}});

  const Dtype dtype = pattern.col.dtype();
  Array crow(dtype, pattern.flat_columns() + 1);
  Array col(dtype, pattern.nnz);
  Array order(Dtype::Int64, pattern.nnz);
  expect_same(TransposeArgs{pattern.view(), crow.mutable_indices(), col.mutable_indices(),
                            order.as<int64_t>()},
              {{crow}, {col}, {order}});
}

TEST(Pattern, RowsAndTranspose) {
  compare_pattern(TestPattern(Integers{}));
  compare_pattern(TestPattern({0, 0}, Dtype::Int32, 1, 3));
  compare_pattern(TestPattern(mixed_lengths()));
  compare_pattern(TestPattern(mixed_lengths(), Dtype::Int64, 3));
  for (const int64_t columns : {1, 255, 256, 257}) {
    compare_pattern(TestPattern({1, 0, columns, 1}));
  }
}

TEST(Pattern, AfterAFaultIndicesForTorchAreStillInRange) {
  const Array crow = Array::of_indices(Dtype::Int64, {7, -5, 1 << 30});
  const Array col = Array::of_indices(Dtype::Int64, {1 << 30, -1, 2});
  Fault fault;
  EmulatedContext context;
  run_cuda(CheckOffsetsArgs{crow.indices(), 2, 3, &fault}, context);
  ASSERT_EQ(context.reported(), &fault);

  Integers rows(3, -1);
  run_cuda(EntryRowsArgs{crow.indices(), 2, 3, rows.data()}, context);
  EXPECT_EQ(rows, (Integers{1, 1, 1}));

  Array new_crow(Dtype::Int64, 4);
  Array new_col(Dtype::Int64, 3);
  Integers order(3, -1);
  run_cuda(TransposeArgs{{crow.indices(), col.indices(), 1, 2, 3, 3},
                         new_crow.mutable_indices(),
                         new_col.mutable_indices(),
                         order.data()},
           context);
  std::ranges::sort(order);
  EXPECT_EQ(order, (Integers{0, 1, 2}));
}

LinearizeArgs linearize_args(const Array& tuples, Array& out) {
  return {tuples.indices(), out.size(), 3, {4, 1000, int64_t{1} << 40}, out.as<int64_t>()};
}

TEST(Linearize, Positions) {
  Integers tuples;
  for (int64_t i = 0; i < 1100; ++i) {
    tuples.insert(tuples.end(), {i / 300, i % 300, random_below(int64_t{1} << 40)});
  }
  const Array indices = Array::of_indices(Dtype::Int64, tuples);
  Array out(Dtype::Int64, 1100);
  LinearizeArgs args = linearize_args(indices, out);
  expect_fault(Fault::Kind::None, args);
  Fault fault;
  args.fault = &fault;
  out.set(7, -1);
  expect_same(args, {{out}});
}

TEST(Linearize, Faults) {
  const auto expect = [](Fault::Kind kind, const Integers& tuples) {
    const Array indices = Array::of_indices(Dtype::Int32, tuples);
    Array out(Dtype::Int64, indices.size() / 3);
    expect_fault(kind, linearize_args(indices, out));
  };
  expect(Fault::Kind::None, {});
  expect(Fault::Kind::OutOfRange, {0, 0, 0, 1, 1000, 0});
  expect(Fault::Kind::OutOfRange, {0, 0, -1});
  expect(Fault::Kind::UnsortedTuples, {0, 0, 0, 1, 2, 3, 1, 2, 3});
  expect(Fault::Kind::UnsortedTuples, {1, 0, 0, 0, 9, 9});
}

}  // namespace
}  // namespace sparseloom::testing
