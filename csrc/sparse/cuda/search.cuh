#pragma once

#include <sparseloom/core/cuda/launch.cuh>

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

}  // namespace sparseloom::cuda
