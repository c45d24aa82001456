// Counter-based randomness: each number is a pure function of a key and a position. Results
// therefore do not depend on threads or devices, and a run resumes from its key alone.
#pragma once

#include <sparseloom/detail/macros.h>

#include <cstdint>

namespace sparseloom {

/// The finaliser of SplitMix64: a bijection in which each input bit affects every output bit.
SPARSELOOM_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// The bits at `counter` in the stream of `key`. They can be the key of a further stream.
SPARSELOOM_HOST_DEVICE constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  return mix_bits(key + (counter + 1) * 0x9e3779b97f4a7c15);
}

/// For short streams inside vector loops, which have no 64-bit multiply. `key` must be random.
SPARSELOOM_HOST_DEVICE constexpr uint32_t random_bits_32(uint32_t key, uint32_t counter) {
  uint32_t x = key + counter * 0x9e3779b9;
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

/// Uniform in the open interval (0, 1).
SPARSELOOM_HOST_DEVICE constexpr float uniform_float(uint32_t bits) {
  return (static_cast<float>(bits >> 9) + 0.5F) * 0x1p-23F;
}

}  // namespace sparseloom
