// Both products, which share their layout of features.
#include "csrc/sparse/matmul_kernel.h"
#include "csrc/sparse/sampled_matmul_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_matmul(const TestPattern& pattern, int64_t heads, int64_t dim,
                    Dtype dtype = Dtype::Float32, bool misaligned = false) {
  SCOPED_TRACE(::testing::Message() << "heads " << heads << ", dim " << dim);
  const Array values = Array::random(dtype, pattern.nnz * heads);
  const Array x = Array::random(dtype, pattern.flat_columns() * heads * dim, misaligned);
  const Array y = Array::random(dtype, pattern.flat_rows() * heads * dim);
  const Array order = random_permutation(pattern.nnz);
  for (const bool fused : {false, true}) {
    Array out(dtype, y.size());
    Array dots(dtype, values.size());
    expect_same(MatmulArgs{pattern.view(), fused ? order.indices() : Indices{}, heads, dim, dtype,
                           values.data(), x.data(), out.data(), fused ? y.data() : nullptr,
                           fused ? dots.data() : nullptr, fused ? 1 : 0.5},
                {{out, 4}, {dots, 1}});
  }
  Array out(dtype, values.size());
  expect_same(SampledMatmulArgs{pattern.view(), heads, dim, dtype, y.data(), x.data(), out.data()},
              {{out, 1}});
}

TEST(Matmul, Thresholds) {
  compare_matmul(TestPattern(among(900, 1, threshold_lengths(1))), 1, 4);
  compare_matmul(TestPattern(threshold_lengths(4), Dtype::Int64), 2, 8);
  compare_matmul(TestPattern(threshold_lengths(32), Dtype::Int32, 2), 3, 60);
}

TEST(Matmul, FeaturesAroundEachWidth) {
  const TestPattern pattern({3, 0, 9, 1, 17, 4}, Dtype::Int32, 2);
  for (const int64_t dim : {1, 2, 3, 4, 5, 12, 31, 32, 33, 124, 128, 132, 260}) {
    for (const int64_t heads : {1, 3, 9}) {
      compare_matmul(pattern, heads, dim);
    }
  }
  compare_matmul(TestPattern({257, 2}), 2, 33);
}

TEST(Matmul, DtypesAndAlignment) {
  const TestPattern pattern(mixed_lengths());
  for (const Dtype dtype : kFloatingDtypes) {
    compare_matmul(pattern, 1, 8, dtype);
    compare_matmul(pattern, 1, 8, dtype, true);
    compare_matmul(TestPattern({3, 0, 9}), 2, 264, dtype);
  }
}

TEST(Matmul, RefusesWhatItsAddressesCannotHold) {
  const TestPattern wide({0}, Dtype::Int64, 1, int64_t{1} << 32);
  EXPECT_THROW(emulate(MatmulArgs{wide.view(), {}, 1, 1, Dtype::Float32}), std::runtime_error);
  const TestPattern small({0});
  EXPECT_THROW(emulate(SampledMatmulArgs{small.view(), 1 << 9, 1 << 20, Dtype::Float64}),
               std::runtime_error);
}

TEST(Matmul, SplitRows) { compare_matmul(TestPattern(split_lengths()), 2, 4, Dtype::Float64); }

TEST(Matmul, Empty) {
  compare_matmul(TestPattern(Integers{}), 1, 4);
  compare_matmul(TestPattern({0, 0}), 1, 4);
  compare_matmul(TestPattern({2, 1}), 0, 4);
}

}  // namespace
}  // namespace sparseloom::testing
