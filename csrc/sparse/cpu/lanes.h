// Operations on lanes that at::vec lacks, or spends several instructions on.
#pragma once

#include <utility>

#include "csrc/core/cpu/vec.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// A Vec as the compiler's own kind of vector.
template <typename T>
C10_ALWAYS_INLINE Few<T, kLanes<T>> native(at::vec::Vectorized<T> values) {
  return std::bit_cast<Few<T, kLanes<T>>>(values);
}

/// `x > 0 ? a : b` in each lane.
template <typename T>
C10_ALWAYS_INLINE Vec<T> where_positive(at::vec::Vectorized<T> x, Vec<T> a, Vec<T> b) {
  return std::bit_cast<Vec<T>>(native(x) > 0 ? native(a) : native(b));
}

/// Exchanges each lane `i` with lane `i ^ distance`.
template <int64_t distance, typename T>
C10_ALWAYS_INLINE Vec<T> swap_lanes(at::vec::Vectorized<T> values) {
  return [lanes = native(values)]<size_t... i>(std::index_sequence<i...>) {
    return std::bit_cast<Vec<T>>(__builtin_shufflevector(lanes, lanes, (i ^ distance)...));
  }(std::make_index_sequence<kLanes<T>>());
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
