// Stands in for CUDA's header. There is no arithmetic, since kernels compute in float.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float number) {
    const auto wide = std::bit_cast<uint32_t>(number);
    // Rounds to nearest, ties to even.
    bits = std::isnan(number) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};
