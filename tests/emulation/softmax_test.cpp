#include "csrc/sparse/cuda/long_rows.cuh"
#include "csrc/sparse/cuda/window.cuh"
#include "csrc/sparse/softmax_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_softmax(const TestPattern& pattern, int64_t heads, const Array& values) {
  const Dtype dtype = values.dtype();
  const Array grad = Array::random(dtype, values.size());
  for (const bool log : {false, true}) {
    SCOPED_TRACE(::testing::Message() << "heads " << heads << ", log " << log);
    Array out(dtype, values.size());
    const SoftmaxArgs forward{pattern.crow.indices(), pattern.rows, pattern.nnz, heads, dtype, log,
                              values.data(),          out.data()};
    expect_same(forward, {{out, log ? 1.0 : 0.0}});

    Array grad_values(dtype, values.size());
    expect_same(SoftmaxBackwardArgs{forward.crow, forward.rows, forward.nnz, heads, dtype, log,
                                    out.data(), grad.data(), grad_values.data()},
                {{grad_values, log ? 1.0 : 0.02}});
  }
}

void compare_softmax(const TestPattern& pattern, int64_t heads, Dtype dtype = Dtype::Float32) {
  compare_softmax(pattern, heads, Array::random(dtype, pattern.nnz * heads));
}

TEST(Softmax, EveryGroupSize) {
  for (const int64_t usual : {0, 3, 8, 25}) {
    compare_softmax(TestPattern(among(usual < 9 ? 1500 : 350, usual, threshold_lengths(2))), 2);
  }
}

TEST(Softmax, AroundTheRegistersOfABlock) {
  compare_softmax(TestPattern({2047, 2048, 0, 2049, 3073}, Dtype::Int64), 2);
}

TEST(Softmax, RowsThatEndAnywhereInAWindow) {
  for (const int64_t length : {1, 15, 16, 17, 511, 512, 513, 1500}) {
    compare_softmax(TestPattern(Integers(9000 / length, length)), 1);
  }
  Integers lengths(400);
  std::ranges::generate(lengths, [] { return random_below(int64_t{2} << random_below(9)); });
  for (const Dtype dtype : kFloatingDtypes) {
    compare_softmax(TestPattern(lengths, Dtype::Int64), 1, dtype);
  }
}

TEST(Softmax, AroundTheEndOfAWindow) {
  for (const auto& [dtype, window] : {std::pair{Dtype::Float32, cuda::Window<float>::kEntries},
                                      {Dtype::Float64, cuda::Window<double>::kEntries}}) {
    for (const int64_t over : {-1, 0, 1}) {
      compare_softmax(TestPattern({window + over, 0, 3}), 1, dtype);
      compare_softmax(TestPattern({5, 0, window - 5 + over, 40, 3 * window + over}), 1, dtype);
    }
  }
}

TEST(Softmax, WindowsOfEmptyRows) {
  Integers lengths(70'000);
  lengths[20'000] = 3;
  lengths[20'002] = 40;
  lengths[50'000] = 1;
  compare_softmax(TestPattern(lengths), 1);
}

TEST(Softmax, Heads) {
  for (const int heads : {2, 3, 8, 31, 32, 33}) {
    compare_softmax(TestPattern(threshold_lengths(std::min(std::bit_ceil<unsigned>(heads), 32U))),
                    heads);
  }
}

TEST(Softmax, Dtypes) {
  for (const Dtype dtype : kFloatingDtypes) {
    compare_softmax(TestPattern(mixed_lengths(), Dtype::Int64), 2, dtype);
  }
}

TEST(Softmax, SplitRows) {
  const TestPattern pattern(split_lengths());
  for (const int64_t heads : {1, 2}) {
    Array values = Array::random(Dtype::Float64, pattern.nnz * heads);
    for (int64_t i = 0; i < cuda::kLeastPartLength * heads; ++i) {
      values.set(pattern.start(4) * heads + i, -INFINITY);  // a part with no mass
    }
    values.set(pattern.start(2) * heads - 1, 30);  // and one with nearly all of it
    compare_softmax(pattern, heads, values);
  }
}

TEST(Softmax, Empty) {
  compare_softmax(TestPattern(Integers{}), 1);
  compare_softmax(TestPattern({0, 0}), 1);
}

TEST(Softmax, InfinitiesAndNaN) {
  // Each head gets its own kind of row; the last is ordinary but large.
  constexpr int64_t kHeads = 6;
  const TestPattern pattern(mixed_lengths());
  Array values = Array::random(Dtype::Float32, pattern.nnz * kHeads);
  for (int64_t entry = 0; entry < pattern.nnz; ++entry) {
    values.set(entry * kHeads, -INFINITY);
    values.set(entry * kHeads + 1, -INFINITY);
    values.set(entry * kHeads + 5, values[entry * kHeads + 5] - 1000);
  }
  for (int64_t row = 0; row < pattern.rows; ++row) {
    if (const int64_t last = pattern.start(row + 1) - 1; last >= pattern.start(row)) {
      values.set(last * kHeads + 1, NAN);
      values.set(last * kHeads + 2, NAN);
      values.set(last * kHeads + 3, INFINITY);
      values.set(last * kHeads + 4, -INFINITY);
    }
  }
  compare_softmax(pattern, kHeads, values);
}

TEST(Softmax, InfinitiesAndNaNStayInTheirRowOfAWindow) {
  for (const int64_t length : {21, 1100, 4200}) {
    const TestPattern pattern(Integers(length < 100 ? 300 : 7, length));
    Array values = Array::random(Dtype::Float32, pattern.nnz);
    for (int64_t row = 0; row + 5 < pattern.rows; row += 7) {
      values.set(pattern.start(row) + random_below(length), NAN);
      values.set(pattern.start(row + 2) + random_below(length), INFINITY);
      values.set(pattern.start(row + 3) + random_below(length), -INFINITY);
      for (int64_t entry = pattern.start(row + 5); entry < pattern.start(row + 6); ++entry) {
        values.set(entry, -INFINITY);
      }
    }
    compare_softmax(pattern, 1, values);
  }
}

}  // namespace
}  // namespace sparseloom::testing
