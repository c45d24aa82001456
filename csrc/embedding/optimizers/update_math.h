// What an update does to one element, on both devices.
#pragma once

#include <sparseloom/detail/random.h>
#include <sparseloom/optimizers/common.h>

#include <cstring>

namespace sparseloom {

/// An optimizer's rule, inside the clipping and decay that all optimizers share.
template <typename Optimizer, typename V>
struct ElementUpdate {
  using Ops = optim::Ops<V>;

  typename Optimizer::template Rule<V> rule;
  V gradient_low, gradient_high, l2, decay, weight_low, weight_high;

  SPARSELOOM_HOST_DEVICE ElementUpdate(const Optimizer& optimizer, double rate, int64_t step)
      : rule(optimizer, optim::step_size(optimizer, rate, step)),
        gradient_low(optimizer.common.clipvalue.low),
        gradient_high(optimizer.common.clipvalue.high),
        l2(optimizer.common.l2),
        decay(optimizer.common.weight_decay_factor *
              (optimizer.common.multiply_weight_decay_factor_by_learning_rate ? rate : 1)),
        weight_low(optimizer.common.clip_weight_min),
        weight_high(optimizer.common.clip_weight_max) {}

  /// What the rule sees of a row's summed gradient.
  SPARSELOOM_HOST_DEVICE V gradient(V weight, V sum) const {
    return Ops::clamp(sum, gradient_low, gradient_high) + l2 * weight;
  }

  SPARSELOOM_HOST_DEVICE V operator()(V weight, V sum, V* slots) const {
    const V updated = rule(weight - decay * weight, gradient(weight, sum), slots);
    return Ops::clamp(updated, weight_low, weight_high);
  }
};

/// The key of the noise that rounds one row in one step.
SPARSELOOM_HOST_DEVICE inline uint32_t rounding_key(uint64_t seed, int64_t step, int64_t row) {
  return static_cast<uint32_t>(random_bits(random_bits(~seed, step), row));
}

/// Clears the low bits of the mantissa, rounding up with a chance equal to the fraction they held.
SPARSELOOM_HOST_DEVICE inline float round_off_bits(float value, int count, uint32_t noise) {
  const uint32_t mask = (1U << count) - 1;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  bits = (bits + (noise & mask)) & ~mask;
  float rounded = 0;
  memcpy(&rounded, &bits, sizeof(bits));
  return std::isnan(value) ? value : rounded;
}

// Stochastic rounding. The result is exact in the narrow type, and its expectation is `value`.

SPARSELOOM_HOST_DEVICE inline float round_for_bfloat16(float value, uint32_t noise) {
  return round_off_bits(value, 16, noise);
}

SPARSELOOM_HOST_DEVICE inline float round_for_float16(float value, uint32_t noise) {
  constexpr float kLargest = 65504;
  // Adding the smallest normal number gives subnormal ones the spacing that they have in float16.
  const float shift = std::abs(value) < 0x1p-14F ? std::copysign(0x1p-14F, value) : 0.0F;
  const float rounded = round_off_bits(value + shift, 13, noise) - shift;
  return optim::Ops<float>::clamp(rounded, -kLargest, kLargest);
}

}  // namespace sparseloom
