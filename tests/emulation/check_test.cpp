#include <numeric>

#include "faults.h"

namespace sparseloom::testing {
namespace {

using enum Fault::Kind;

Integers count_up(int64_t size) {
  Integers numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

void expect_in_offsets(Fault::Kind kind, const Integers& offsets, int64_t entries) {
  for (const Dtype dtype : {Dtype::Int32, Dtype::Int64}) {
    const Array array = Array::of_indices(dtype, offsets);
    expect_fault(kind, CheckOffsetsArgs{array.indices(), array.size() - 1, entries});
  }
}

void expect_in_indices(Fault::Kind kind, const Integers& indices, int64_t limit,
                       const Integers& offsets = {}) {
  for (const Dtype dtype : {Dtype::Int32, Dtype::Int64}) {
    const Array array = Array::of_indices(dtype, indices);
    const Array rows = Array::of_indices(dtype, offsets);
    expect_fault(kind, CheckIndicesArgs{array.indices(), array.size(), limit, rows.indices(),
                                        std::max<int64_t>(rows.size() - 1, 0)});
  }
}

TEST(Check, Offsets) {
  expect_in_offsets(None, {0}, 0);
  expect_in_offsets(None, {0, 0, 2, 2}, 2);
  expect_in_offsets(WrongStart, {1, 0}, 2);
  expect_in_offsets(WrongEnd, {0}, 1);
  expect_in_offsets(Decreasing, {0, 3, 1}, 2);
  for (const int64_t size : {1022, 1023, 1024, 1025}) {
    expect_in_offsets(WrongEnd, count_up(size), size);
  }
}

TEST(Check, Indices) {
  expect_in_indices(None, {}, 0, {0});
  expect_in_indices(None, {2, 2, 0}, 3);
  expect_in_indices(None, {1, 2, 2, 0}, 3, {0, 0, 2, 2, 3, 4, 4});
  expect_in_indices(OutOfRange, {0, -1}, 3);
  expect_in_indices(OutOfRange, {1, 0, 3}, 3, {0, 3});
  expect_in_indices(UnsortedInRow, {1, 0, 2, 2}, 3, {0, 1, 1, 4});
}

TEST(Check, NamesTheFirstOfManyFaults) {
  for (const int64_t first : {1, 255, 256, 1023, 1024, 2999}) {
    Integers indices = count_up(3000);
    std::fill(indices.begin() + first, indices.end(), 0);
    expect_in_indices(UnsortedInRow, indices, 3000, {0, 3000});
    expect_in_indices(OutOfRange, count_up(3000), first);
  }
}

TEST(Check, ValuesThatMask) {
  for (const Dtype dtype : {Dtype::Float32, Dtype::Float64, Dtype::BFloat16, Dtype::Float16,
                            Dtype::Int8, Dtype::Int64}) {
    for (const double last : {1, -99, 0, -100, -128}) {
      Array values(dtype, int64_t{700} * 3);
      for (int64_t i = 0; i < values.size(); ++i) {
        values.set(i, i + 1 < values.size() ? 2 : last);
      }
      expect_fault(last == 1 || last == -99 ? None : Masked,
                   CheckUnmaskedArgs{dtype, values.data(), 700, 3});
    }
  }
}

TEST(Check, AFaultStopsLaterKernels) {
  const Array offsets = Array::of_indices(Dtype::Int64, {0, 1 << 30, 2});
  Fault first;
  Fault second;
  EmulatedContext context;
  run_cuda(CheckOffsetsArgs{offsets.indices(), 2, 2, &first}, context);
  // This would read far out of bounds.
  run_cuda(CheckIndicesArgs{offsets.indices(), 5000, 1, {}, 0, &second}, context);
  EXPECT_EQ(context.reported(), &first);
  EXPECT_EQ(second.kind, None);
}

}  // namespace
}  // namespace sparseloom::testing
