#pragma once

#include <limits>
#include <numbers>

#include "csrc/core/cpu/vec.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

template <typename T>
constexpr T kMinusInfinity = -std::numeric_limits<T>::infinity();

/// `e^x` to a few ulp, inline; at::vec's own is a call into Sleef, which torch may not export.
/// Results well below the normal range are 0, and NaN stays NaN. Those near overflow or past it are
/// huge, of either sign, or NaN.
template <typename T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> exp_lanes(at::vec::Vectorized<T> x) {
  using Bits = at::vec::int_same_size_t<T>;
  using Limits = std::numeric_limits<T>;
  constexpr int kMantissaBits = Limits::digits - 1;
  // Here the biased exponent is 0, and so is the power of two.
  constexpr T kLowest = (Limits::min_exponent - 2) * std::numbers::ln2_v<T>;
  constexpr T kHighest = (Limits::max_exponent - 1) * std::numbers::ln2_v<T>;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr T kRounder = T(3) * T(Bits{1} << (kMantissaBits - 1)) + (Limits::max_exponent - 1);
  constexpr T kLn2High = 0.693145751953125;  // few bits, so that multiples of it are exact
  constexpr T kLn2Low = 1.42860682030941723212e-6;
  static constexpr auto kTerms = [] {
    if constexpr (std::is_same_v<T, float>) {
      // Of all that start with 1, these make the largest relative error least: 1e-7.
      return std::array{1.0F,         0.999999702F,  0.499991447F,
                        0.166676402F, 0.0418983921F, 0.00829022937F};
    } else {
      std::array<T, 14> taylor{1};
      for (size_t i = 1; i < taylor.size(); ++i) {
        taylor[i] = taylor[i - 1] / T(i);
      }
      return taylor;
    }
  }();

  // AVX-512 scales by a power of two in one step, which overflows as it should, and can be masked.
  constexpr bool kScales = kIsa == Isa::AVX512 && std::is_same_v<T, float>;

  // e^x = 2^n * e^r, with |r| at most half of ln 2.
  const Vec<T> bounded = kScales ? x : at::vec::clamp(x, Vec<T>(kLowest), Vec<T>(kHighest));
  const Vec<T> rounded =
      at::vec::fmadd(bounded, Vec<T>(std::numbers::log2e_v<T>), Vec<T>(kRounder));
  const Vec<T> n = rounded - Vec<T>(kRounder);
  // A fused product errs only as if x were off by 3e-9 of itself, far less than its own rounding.
  constexpr bool kIsOneStep = kIsa != Isa::DEFAULT && std::is_same_v<T, float>;
  const Vec<T> r = kIsOneStep ? at::vec::fmadd(n, Vec<T>(-std::numbers::ln2_v<T>), bounded)
                              : at::vec::fmadd(n, Vec<T>(-kLn2Low),
                                               at::vec::fmadd(n, Vec<T>(-kLn2High), bounded));
  Vec<T> series(kTerms.back());
#pragma GCC unroll 16
  for (int i = kTerms.size() - 2; i >= 0; --i) {
    series = at::vec::fmadd(series, r, Vec<T>(kTerms[i]));
  }
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (kScales) {
    const Vec<T> lowest_normal((Limits::min_exponent - 1) * std::numbers::ln2_v<T>);
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, lowest_normal, _CMP_NLE_UQ), series, n);
  }
#endif
  const Vec<T> power =
      at::vec::cast<T>(at::vec::cast<Bits>(rounded) << at::vec::Vectorized<Bits>(kMantissaBits));
  return series * power;
}

/// What to subtract before `exp_lanes`: the maximum, or 0 where everything is masked.
template <typename T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> softmax_shift(at::vec::Vectorized<T> max) {
  return Vec<T>::blendv(max, Vec<T>(0), max == Vec<T>(kMinusInfinity<T>));
}

/// A maximum that need not notice NaN, which reaches the row's sum anyway.
template <typename T>
C10_ALWAYS_INLINE at::vec::Vectorized<T> larger(at::vec::Vectorized<T> a,
                                                at::vec::Vectorized<T> b) {
  return at::vec::clamp_min(a, b);
}

template <typename T>
C10_ALWAYS_INLINE T max_lanes(at::vec::Vectorized<T> values) {
  return reduce_lanes(values, [](Vec<T> a, Vec<T> b) { return larger(a, b); });
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
