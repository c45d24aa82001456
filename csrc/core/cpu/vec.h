// What CPU kernels need on top of at::vec.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <type_traits>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/dispatch.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

template <typename T>
using Math = at::opmath_type<T>;

/// A vector of T's math type.
template <typename T>
using Vec = at::vec::Vectorized<Math<T>>;

template <typename T>
constexpr int64_t kLanes = Vec<T>::size();

inline constexpr DispatchFloating<c10::BFloat16, c10::Half> dispatch_floating;
inline constexpr DispatchAll<c10::BFloat16, c10::Half> dispatch_all;

template <typename T>
C10_ALWAYS_INLINE Vec<T> load(const T* data) {
  if constexpr (std::is_same_v<T, Math<T>>) {
    return Vec<T>::loadu(data);
  } else {
    Vec<T> values;
    at::vec::load_to_float(data, values);
    return values;
  }
}

template <typename T>
C10_ALWAYS_INLINE void store(T* data, Vec<T> values) {
  if constexpr (std::is_same_v<T, Math<T>>) {
    values.store(data);
  } else {
    at::vec::convert_from_float<T>(values, values).store(data, kLanes<T>);
  }
}

/// Loads `count` elements, fewer than a vector's worth, and zeros after them.
template <typename T>
C10_ALWAYS_INLINE Vec<T> load_first(const T* data, int64_t count) {
  if constexpr (std::is_same_v<T, Math<T>>) {
    return Vec<T>::loadu(data, count);
  } else {
    return std::get<0>(at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(data, count)));
  }
}

/// `width` lanes of ones, then as many of zeros.
template <typename T, int64_t width>
static constexpr auto kLaneMasks = [] {
  std::array<at::vec::int_same_size_t<T>, 2 * width> masks{};
  std::fill_n(masks.begin(), width, -1);
  return masks;
}();

/// A mask of the first `count` lanes, without a branch. Any count is allowed.
template <typename T>
C10_ALWAYS_INLINE Vec<T> lanes_below(int64_t count) {
  const int64_t skipped = kLanes<T> - std::clamp<int64_t>(count, 0, kLanes<T>);
  return Vec<T>::loadu(&kLaneMasks<T, kLanes<T>>[skipped]);
}

/// at::vec folds doubles through the stack, with a stall for each lane.
template <typename T, typename Combine>
C10_ALWAYS_INLINE T reduce_lanes(at::vec::Vectorized<T> values, const Combine& combine) {
  if constexpr (std::is_same_v<T, double>) {
    const auto lanes = std::bit_cast<std::array<T, kLanes<T>>>(values);
    Vec<T> result = values;
    for (int64_t i = 1; i < kLanes<T>; ++i) {
      result = combine(result, Vec<T>(lanes[i]));
    }
    return std::bit_cast<std::array<T, kLanes<T>>>(result)[0];
  } else {
    return at::vec::vec_reduce_all<T>(combine, values);
  }
}

template <typename T>
C10_ALWAYS_INLINE T sum_lanes(at::vec::Vectorized<T> values) {
  return reduce_lanes(values, [](Vec<T> a, Vec<T> b) { return a + b; });
}

/// A vector of any power of two of lanes.
template <typename T, int count>
using Few [[gnu::vector_size(count * sizeof(T))]] = T;
template <typename T>
using Four = Few<T, 4>;

/// The sums of four vectors, for little more than the cost of one. Each is added up the same way.
template <typename T>
C10_ALWAYS_INLINE Four<T> sum_lanes(const std::array<at::vec::Vectorized<T>, 4>& vectors) {
  const auto& [a, b, c, d] = vectors;
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<T, float>) {
    const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<T, float>) {
    const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  }
#endif
  return Four<T>{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

template <typename T>
Math<T> dot(const T* a, const T* b, int64_t count) {
  Vec<T> lanes(0);
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    lanes = at::vec::fmadd(sparseloom::load(a + i), sparseloom::load(b + i), lanes);
  }
  Math<T> total = sum_lanes(lanes);
  for (; i < count; ++i) {
    total += Math<T>(a[i]) * Math<T>(b[i]);
  }
  return total;
}

/// L2 holds more, and can wait for several times as many lines from memory at once. The values are
/// those of `__builtin_prefetch`.
enum class Into : int8_t { L1 = 3, L2 = 2 };

/// Starts loading `count` elements.
template <Into cache = Into::L1, typename T>
C10_ALWAYS_INLINE void prefetch(const T* data, int64_t count = 1) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) {
    __builtin_prefetch(data + i, /*rw=*/0, static_cast<int>(cache));
  }
}

/// For a loop that goes through an array in order, which a processor alone follows too timidly.
C10_ALWAYS_INLINE void prefetch_ahead(const void* position) {
  constexpr int64_t kBytesAhead = 2048;
  prefetch<Into::L2>(static_cast<const char*>(position) + kBytesAhead);
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
