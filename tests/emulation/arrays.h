// Arrays of a dtype chosen at run time. Each is its own allocation of the exact size, so that the
// sanitizer sees any overrun.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "csrc/core/kernel.h"

namespace sparseloom::testing {

using Integers = std::vector<int64_t>;

inline constexpr Dtype kFloatingDtypes[] = {Dtype::Float32, Dtype::Float64, Dtype::BFloat16,
                                            Dtype::Float16};
inline constexpr Dtype kAllDtypes[] = {Dtype::Float32, Dtype::Float64, Dtype::BFloat16,
                                       Dtype::Float16, Dtype::UInt8,   Dtype::Int8,
                                       Dtype::Int16,   Dtype::Int32,   Dtype::Int64};

Dtype math_dtype(Dtype dtype);

class Array {
 public:
  /// Filled with garbage. `misaligned` starts it one element past a multiple of 16 bytes.
  Array(Dtype dtype, int64_t size, bool misaligned = false);
  /// Uniform in [-1, 1], or over all values of an integer type. Each test has its own seed.
  static Array random(Dtype dtype, int64_t size, bool misaligned = false);
  /// `dtype` is Int32 or Int64.
  static Array of_indices(Dtype dtype, const Integers& indices);

  Dtype dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  void* data() { return bytes_.data() + offset_; }
  const void* data() const { return bytes_.data() + offset_; }
  template <typename T>
  T* as() {
    return static_cast<T*>(data());
  }
  Indices indices() const { return {data(), dtype_ == Dtype::Int64}; }
  MutableIndices mutable_indices() { return {data(), dtype_ == Dtype::Int64}; }

  /// A long double holds any int64 exactly.
  long double operator[](int64_t i) const;
  void set(int64_t i, long double value);
  /// Both keep their addresses.
  void swap_contents(Array& other);

 private:
  Dtype dtype_;
  int64_t size_;
  size_t offset_;
  std::vector<std::byte> bytes_;
};

/// Integers, infinities and NaN must match. Other numbers may differ by a few roundings of
/// `|expected| + magnitude`, where `magnitude` is the size of what may have cancelled in a sum.
::testing::AssertionResult are_close(const Array& actual, const Array& expected,
                                     double magnitude = 0);

/// Uniform in [0, limit).
int64_t random_below(int64_t limit);

}  // namespace sparseloom::testing
