#pragma once

#include <sparseloom/optimizers/common.h>

namespace SPARSELOOM_API sparseloom {
namespace optim {

/// Adagrad with one accumulator for each row.
struct RowwiseAdagrad {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr int kSlots = 1;
  static constexpr bool kRowwise = true;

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

    SPARSELOOM_HOST_DEVICE Rule(const RowwiseAdagrad& /*options*/, double size) : rate(size) {}

    /// Runs once for a row. Its result is the first slot of each element's call.
    SPARSELOOM_HOST_DEVICE V start_row(V mean_square, V& accumulator) const {
      accumulator = accumulator + mean_square;
      return Ops<V>::divide_or_zero(rate, Ops<V>::sqrt(accumulator));
    }

    SPARSELOOM_HOST_DEVICE V operator()(V weight, V gradient, V* row_rate) const {
      return weight - *row_rate * gradient;
    }
  };
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
