// Kernels that look for the first bad index or value.
#pragma once

#include <type_traits>

#include "csrc/core/kernel.h"

namespace sparseloom {

struct Fault {
  enum class Kind : int32_t {
    None,
    WrongStart,      // offsets[0] is `value`
    WrongEnd,        // the last offset is `value`, and there are `other` entries
    Decreasing,      // offsets[position] is `value`, after `other`
    OutOfRange,      // indices[position] is `value`, outside [0, `other`)
    UnsortedInRow,   // `row` has `value` after `other`, at `position`
    UnsortedTuples,  // the tuple at `position` does not come after the one before
    NotFinite,       // a gradient, whose update is refused
    Masked,          // the entry at `position` has a value that says to leave it out
  };
  Kind kind = Kind::None;
  int64_t position = 0;
  int64_t value = 0;
  int64_t other = 0;
  int64_t row = 0;
};

/// Offsets must go from 0 to `entries` without decreasing.
struct CheckOffsetsArgs {
  Indices offsets;  // [rows + 1]
  int64_t rows;
  int64_t entries;
  Fault* fault;
};

/// Indices must lie in [0, limit) and, if there are offsets, increase within each row.
struct CheckIndicesArgs {
  Indices indices;  // [entries]
  int64_t entries;
  int64_t limit;
  Indices offsets;  // [rows + 1], already checked, or null
  int64_t rows;
  Fault* fault;
  bool may_repeat = false;  // within a row

  template <typename Index>
  SPARSELOOM_HOST_DEVICE bool is_out_of_order(Index before, Index index) const {
    return (index < before) | ((index == before) & !may_repeat);
  }
};

/// No value may be one with which a mask leaves an entry out.
struct CheckUnmaskedArgs {
  Dtype dtype;
  const void* values;  // [entries, heads]
  int64_t entries;
  int64_t heads;
  Fault* fault;

  /// Additive masks use minus infinity, or any number whose exponential vanishes.
  template <typename T>
  SPARSELOOM_HOST_DEVICE static bool masks(T value) {
    using Number = std::conditional_t<sizeof(T) == sizeof(double), double, float>;
    const auto number = static_cast<Number>(value);
    return (number == 0) | (number <= -100);
  }
};

}  // namespace sparseloom
