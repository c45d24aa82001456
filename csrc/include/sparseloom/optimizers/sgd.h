#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

struct SGD {
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = 0;

  double learning_rate = 0.01;
  Common common;

  std::array<Slot, kSlots> slots() const { return {}; }
  void visit(auto& /*visitor*/) {}

  template <typename V>
  struct Rule {
    V rate;

    SPARSELOOM_HOST_DEVICE Rule(const SGD& /*options*/, double size) : rate(size) {}

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* /*slots*/) const {
      return weight - rate * gradient;
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
