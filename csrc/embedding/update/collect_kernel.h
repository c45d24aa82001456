// From the activations' gradients to what an update needs.
#pragma once

#include <limits>
#include <span>

#include "csrc/core/check_kernel.h"
#include "csrc/embedding/table/views.h"

namespace sparseloom {

/// The one number of the variable's gradient; see gradients.h.
struct Probe {
  /// Too small to change a norm, and a power of two that any loss scale divides exactly.
  static constexpr double kUnit = 0x1p-24;

  Dtype dtype;  // Float32 or Float64
  void* number;

  SPARSELOOM_HOST_DEVICE double value() const {
    return dtype == Dtype::Float64 ? *static_cast<double*>(number) : *static_cast<float*>(number);
  }
  SPARSELOOM_HOST_DEVICE void note_overflow() const {
    dtype == Dtype::Float64 ? void(*static_cast<double*>(number) = INFINITY)
                            : void(*static_cast<float*>(number) = INFINITY);
  }
};

struct CollectJob {
  BagsView bags;
  Combiner combiner;
  Dtype dtype;           // Float32 or Float64
  const void* upstream;  // [bags, dim], with rows `stride` apart
  int64_t stride;
  int64_t dim;
  double room;  // the share of the largest number that one weighted row of `out` may reach
  void* out;    // [bags, dim]; on the CPU, may be `upstream`

  template <typename M>
  SPARSELOOM_HOST_DEVICE M limit() const {
    return std::numeric_limits<M>::max() * static_cast<M>(room);
  }
};

/// Copies each bag's gradient, divided by the bag's divisor. Notes an overflow if one that reaches
/// a row is NaN or too large. The copies are always finite, so that a factor of zero clears them.
struct CollectArgs {
  std::span<const CollectJob> jobs;  // in host memory
  Probe probe;
};

struct RescaleJob {
  Dtype dtype;  // Float32 or Float64
  void* values;
  int64_t count;
};

/// Passes on the factor that the probe has gained. It reads no values if that is 1, as it mostly
/// is.
struct RescaleArgs {
  std::span<const RescaleJob> jobs;  // in host memory
  Probe probe;
  double most;
  Fault* fault;  // if not null, for a probe that is not finite; on CUDA, that blocks the update

  SPARSELOOM_HOST_DEVICE static double factor(Probe probe, double most) {
    return std::isfinite(probe.value()) ? std::fmin(probe.value() / Probe::kUnit, most) : 0;
  }
};

}  // namespace sparseloom
