#pragma once

#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

/// The first `i` of [low, high) for which `is_before(i)` is false, or `high`.
template <typename Predicate>
__device__ int64_t partition_point(int64_t low, int64_t high, const Predicate& is_before) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

/// The same in a fifth of the steps. The whole warp must call this, with the same arguments.
template <typename Predicate>
__device__ int64_t warp_partition_point(int64_t low, int64_t high, const Predicate& is_before) {
  while (low < high) {
    const int64_t step = ceil_div(high - low, kWarpSize);
    const int64_t probe = low + (lane_index() + 1) * step - 1;
    low += __popc(__ballot_sync(kAllLanes, probe < high && is_before(probe))) * step;
    high = std::min(high, low + step - 1);
  }
  return low;
}

}  // namespace sparseloom::cuda
