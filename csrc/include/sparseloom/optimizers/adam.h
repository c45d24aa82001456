#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

/// Without `sum_inside_sqrt` this is torch.optim.SparseAdam, and without `bias_correction` it is
/// TensorFlow's TPU Adam.
struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr int kSlots = 2;

  double learning_rate = 0.001;
  double beta_1 = 0.9;
  double beta_2 = 0.999;
  double epsilon = 1e-7;
  bool lazy_adam = true;  // otherwise every row is updated, the unused ones with a zero gradient
  bool sum_inside_sqrt = true;
  bool bias_correction = true;
  Common common;

  std::array<Slot, kSlots> slots() const { return {{{"momentum"}, {"velocity"}}}; }
  void visit(auto& visitor) {
    visitor("beta_1", beta_1, Domain::BelowOne);
    visitor("beta_2", beta_2, Domain::BelowOne);
    visitor("epsilon", epsilon, Domain::NotNegative);
    visitor("lazy_adam", lazy_adam);
    visitor("sum_inside_sqrt", sum_inside_sqrt);
    visitor("bias_correction", bias_correction);
  }

  bool updates_every_row() const { return !lazy_adam; }

  SPARSELOOM_HOST_DEVICE double step_size(double rate, int64_t step) const {
    const auto t = static_cast<double>(step);
    return bias_correction ? rate * std::sqrt(1 - std::pow(beta_2, t)) / (1 - std::pow(beta_1, t))
                           : rate;
  }

  template <typename V>
  struct Rule {
    V rate, add_1, add_2, inside, outside;

    SPARSELOOM_HOST_DEVICE Rule(const Adam& options, double size)
        : rate(size),
          add_1(1 - options.beta_1),
          add_2(1 - options.beta_2),
          inside(options.sum_inside_sqrt ? options.epsilon * options.epsilon : 0),
          outside(options.sum_inside_sqrt ? 0 : options.epsilon) {}

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* slots) const {
      V& mean = slots[0];
      V& square = slots[1];
      mean = mean + add_1 * (gradient - mean);
      square = square + add_2 * (gradient * gradient - square);
      return weight - rate * Ops<V>::divide_or_zero(mean, Ops<V>::sqrt(square + inside) + outside);
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
