// Hashes and random numbers that are the same on every machine, since runs store their results.
#pragma once

#include <sparseloom/detail/random.h>

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

namespace sparseloom::training {

/// XXH3, 64 bits.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

/// SplitMix64. The distributions of <random> differ between standard libraries.
class Random {
 public:
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(mix_bits(mix_bits(seed) + stream)) {}

  uint64_t next() { return mix_bits(state_ += 0x9E3779B97F4A7C15); }
  uint64_t below(uint64_t bound) { return (static_cast<__uint128_t>(next()) * bound) >> 64; }

  template <typename T>
  void shuffle(std::vector<T>& values) {
    for (size_t left = values.size(); left > 1; --left) {
      std::swap(values[left - 1], values[below(left)]);
    }
  }

 private:
  uint64_t state_;
};

}  // namespace sparseloom::training
