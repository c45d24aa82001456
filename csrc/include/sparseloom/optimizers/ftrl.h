#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

/// Follow the regularised leader.
struct FTRL {
  static constexpr const char* kName = "ftrl";
  static constexpr int kSlots = 2;

  double learning_rate = 0.001;
  double learning_rate_power = -0.5;
  double l1_regularization_strength = 0;
  double l2_regularization_strength = 0;
  double beta = 0;
  double initial_accumulator_value = 0.1;
  bool multiply_linear_by_learning_rate = false;
  Common common;

  std::array<Slot, kSlots> slots() const {
    return {{{"accumulator", initial_accumulator_value}, {"linear"}}};
  }
  void visit(auto& visitor) {
    visitor("learning_rate_power", learning_rate_power, Domain::NotPositive);
    visitor("l1_regularization_strength", l1_regularization_strength, Domain::NotNegative);
    visitor("l2_regularization_strength", l2_regularization_strength, Domain::NotNegative);
    visitor("beta", beta, Domain::NotNegative);
    visitor("initial_accumulator_value", initial_accumulator_value, Domain::NotNegative);
    visitor("multiply_linear_by_learning_rate", multiply_linear_by_learning_rate);
  }

  template <typename V>
  struct Rule {
    V scale, scale_by_rate, l1, l2, beta;  // `scale` is the factor that the linear slot carries
    Power<V> power;
    bool is_stopped;  // the formula divides by the rate, and a schedule may bring that to zero

    SPARSELOOM_HOST_DEVICE Rule(const FTRL& options, double size)
        : Rule(options, size, options.multiply_linear_by_learning_rate ? size : 1) {}

    SPARSELOOM_HOST_DEVICE Rule(const FTRL& options, double size, double factor)
        : scale(factor),
          scale_by_rate(size == 0 ? 0 : factor / size),
          l1(factor * options.l1_regularization_strength),
          l2(factor * 2 * options.l2_regularization_strength),
          beta(options.beta),
          power(-options.learning_rate_power),
          is_stopped(size == 0) {}

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* slots) const {
      if (is_stopped) {
        return weight;
      }
      V& accumulator = slots[0];
      V& linear = slots[1];
      const V before = power(accumulator);
      accumulator = accumulator + gradient * gradient;
      const V after = power(accumulator);
      linear = linear + scale * gradient - (after - before) * weight * scale_by_rate;
      return Ops<V>::divide_or_zero(Ops<V>::clamp(linear, V(0) - l1, l1) - linear,
                                    (after + beta) * scale_by_rate + l2);
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
