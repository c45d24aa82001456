// Reductions in a fixed order, which is what makes results deterministic.
#pragma once

#include <array>
#include <cmath>

#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores NaN.
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return std::fmax(a, b);
  }
};

/// Within each group of `size` lanes, combines the lanes that are a multiple of `stride` apart, and
/// gives each of them the result. Both are powers of two. The whole warp must call this.
template <typename T, size_t count, typename Combine>
__device__ std::array<T, count> warp_reduce(std::array<T, count> values, Combine combine,
                                            int size = kWarpSize, int stride = 1) {
  for (int distance = stride; distance < size; distance *= 2) {
#pragma unroll
    for (T& value : values) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
  return values;
}

template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine, int size = kWarpSize, int stride = 1) {
  return warp_reduce(std::array{value}, combine, size, stride)[0];
}

/// The same over the whole block, which must all call this. `stride` is at most a warp.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine, int stride = 1) {
  __shared__ T partials[kMaxBlockSize];
  partials[threadIdx.x] = warp_reduce(value, combine, kWarpSize, stride);
  __syncthreads();
  value = partials[lane_index()];
  for (unsigned i = lane_index() + kWarpSize; i < blockDim.x; i += kWarpSize) {
    value = combine(value, partials[i]);
  }
  __syncthreads();  // The next call overwrites the partial results.
  return value;
}

template <typename T, size_t count, typename Combine>
__device__ std::array<T, count> block_reduce(std::array<T, count> values, Combine combine,
                                             int stride = 1) {
#pragma unroll
  for (T& value : values) {
    value = block_reduce(value, combine, stride);
  }
  return values;
}

}  // namespace sparseloom::cuda
