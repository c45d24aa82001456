// What every optimizer is made of. Both devices compile this, so it includes no torch header.
//
// An optimizer is a struct of its arguments, listed in optim.h, that has:
//   kName, kSlots         its name in configs, and how many tensors of state it keeps for a table
//   slots()               what those are called and start from
//   visit(visitor)        its own arguments, each with its name and its valid range
//   Rule<V>               its formula, where V is one number on CUDA and a vector of them on the
//   CPU
// and, where the defaults in this file do not fit, kRowwise and step_size().
#pragma once

#include <sparseloom/detail/macros.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

namespace SPARSELOOM_API sparseloom {
namespace optim {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Interval {
  double low = -kInfinity;
  double high = kInfinity;

  constexpr Interval() = default;
  constexpr Interval(double bound) : low(-bound), high(bound) {}
  constexpr Interval(double from, double to) : low(from), high(to) {}
};

/// The values that an argument may take.
enum class Domain { Any, NotNegative, NotPositive, Positive, BelowOne, UpToOne };

/// The arguments that every optimizer takes, in the order in which they act on a row.
struct Common {
  Interval clipvalue;
  double l2 = 0;  // coupled decay, added to the gradient
  double weight_decay_factor = 0;
  bool multiply_weight_decay_factor_by_learning_rate = false;
  double clip_weight_min = -kInfinity;
  double clip_weight_max = kInfinity;

  void visit(auto& visitor) {
    visitor("clipvalue", clipvalue);
    visitor("l2", l2, Domain::NotNegative);
    visitor("weight_decay_factor", weight_decay_factor, Domain::NotNegative);
    visitor("multiply_weight_decay_factor_by_learning_rate",
            multiply_weight_decay_factor_by_learning_rate);
    visitor("clip_weight_min", clip_weight_min, Domain::Any);
    visitor("clip_weight_max", clip_weight_max, Domain::Any);
  }
};

constexpr int kMaxSlots = 2;

struct Slot {
  const char* name;
  double initial_value = 0;
};

/// Whether the slots hold one number for each row, which follows the row's mean squared gradient.
template <typename Optimizer>
constexpr bool kIsRowwise = requires { Optimizer::kRowwise; };

/// The rate that the rule gets at the table's `step`, which counts from 1.
template <typename Optimizer>
SPARSELOOM_HOST_DEVICE double step_size(const Optimizer& optimizer, double rate, int64_t step) {
  if constexpr (requires { optimizer.step_size(rate, step); }) {
    return optimizer.step_size(rate, step);
  } else {
    return rate;
  }
}

/// The functions that rules need beyond arithmetic. The CPU kernel adds those for vectors.
template <typename V>
struct Ops {
  SPARSELOOM_HOST_DEVICE static V sqrt(V x) { return std::sqrt(x); }
  SPARSELOOM_HOST_DEVICE static V pow(V x, V exponent) { return std::pow(x, exponent); }
  SPARSELOOM_HOST_DEVICE static V clamp(V x, V low, V high) {
    return x < low ? low : (x > high ? high : x);
  }
  SPARSELOOM_HOST_DEVICE static V divide_or_zero(V x, V y) { return y == 0 ? 0 : x / y; }
};

/// `x` to a fixed power, which by default is one half and then far cheaper.
template <typename V>
struct Power {
  V exponent;
  bool is_root;

  SPARSELOOM_HOST_DEVICE explicit Power(double p) : exponent(p), is_root(p == 0.5) {}
  SPARSELOOM_HOST_DEVICE V operator()(V x) const {
    return is_root ? Ops<V>::sqrt(x) : Ops<V>::pow(x, exponent);
  }
};

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
