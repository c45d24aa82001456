#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr int kSlots = 1;

  double learning_rate = 0.001;
  double initial_accumulator_value = 0.1;
  Common common;

  std::array<Slot, kSlots> slots() const { return {{{"accumulator", initial_accumulator_value}}}; }
  void visit(auto& visitor) {
    visitor("initial_accumulator_value", initial_accumulator_value, Domain::NotNegative);
  }

  template <typename V>
  struct Rule {
    V rate;

    SPARSELOOM_HOST_DEVICE Rule(const Adagrad& /*options*/, double size) : rate(size) {}

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* slots) const {
      V& accumulator = slots[0];
      accumulator = accumulator + gradient * gradient;
      return weight - rate * Ops<V>::divide_or_zero(gradient, Ops<V>::sqrt(accumulator));
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
