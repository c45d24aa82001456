#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

struct AdagradMomentum {
  static constexpr const char* kName = "adagrad_momentum";
  static constexpr int kSlots = 2;

  double learning_rate = 0.001;
  double momentum = 0;
  bool use_nesterov = false;
  double exponent = 2;
  double beta2 = 1;
  double epsilon = 1e-10;
  Common common;

  std::array<Slot, kSlots> slots() const { return {{{"accumulator"}, {"momentum"}}}; }
  void visit(auto& visitor) {
    visitor("momentum", momentum, Domain::UpToOne);
    visitor("use_nesterov", use_nesterov);
    visitor("exponent", exponent, Domain::Positive);
    visitor("beta2", beta2, Domain::UpToOne);
    visitor("epsilon", epsilon, Domain::NotNegative);
  }

  template <typename V>
  struct Rule {
    V rate, momentum, keep, add, epsilon;
    Power<V> root;
    bool use_nesterov;

    SPARSELOOM_HOST_DEVICE Rule(const AdagradMomentum& options, double size)
        : rate(size),
          momentum(options.momentum),
          keep(options.beta2),
          add(options.beta2 == 1 ? 1 : 1 - options.beta2),
          epsilon(options.epsilon),
          root(1 / options.exponent),
          use_nesterov(options.use_nesterov) {}

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* slots) const {
      V& accumulator = slots[0];
      V& velocity = slots[1];
      accumulator = keep * accumulator + add * gradient * gradient;
      const V update = Ops<V>::divide_or_zero(gradient, root(accumulator + epsilon));
      velocity = momentum * velocity + update;
      return weight - rate * (use_nesterov ? momentum * velocity + update : velocity);
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
