// From the activations' gradients to what an update needs.
#pragma once

#include <limits>
#include <span>

#include "csrc/embedding/table/views.h"

namespace sparseloom {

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

/// Copies each bag's gradient, divided by the bag's divisor. Sets `overflow` if one that reaches a
/// row is NaN or too large. The copies are always finite, so that a factor of zero clears them.
struct CollectArgs {
  std::span<const CollectJob> jobs;  // in host memory
  bool* overflow;
};

}  // namespace sparseloom
