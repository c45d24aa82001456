// How kernels are launched.
//
// A kernel is a `__device__` function, in an anonymous namespace. `launch` wraps it in a
// `__global__` one that does nothing while the fault flag is set, so a kernel may trust indices
// whose checks were queued before it in the same op.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "csrc/core/cuda/context.h"

namespace sparseloom::cuda {

constexpr int kWarpBits = 5;
constexpr int kWarpSize = 1 << kWarpBits;
constexpr int kBlockBits = 8;
constexpr int kBlockSize = 1 << kBlockBits;
constexpr int kMaxBlockBits = 9;
constexpr int kMaxBlockSize = 1 << kMaxBlockBits;
constexpr int kMaxBlocksY = 65535;
constexpr unsigned kAllLanes = 0xffffffff;

struct Grid {
  int64_t blocks;
  int threads = kBlockSize;  // whole warps, up to kMaxBlockSize
  int blocks_y = 1;
};

/// A grid with at least `threads` threads.
inline Grid grid_for(int64_t threads) { return {ceil_div(threads, kBlockSize)}; }

/// The log2 of the smallest group of lanes, up to a warp, that has one for each of `count` things.
inline int lane_bits(int64_t count) {
  return std::countr_zero(std::bit_ceil<uint32_t>(std::clamp<int64_t>(count, 1, kWarpSize)));
}

__device__ inline int64_t thread_index() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}
__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

namespace detail {

template <size_t index, typename T>
struct Parameter {
  T value;
};

/// A kernel with its arguments, as one object that is passed by copying bytes.
template <auto kernel, typename Sequence, typename... Params>
struct Call;

template <auto kernel, size_t... index, typename... Params>
struct Call<kernel, std::index_sequence<index...>, Params...> : Parameter<index, Params>... {
  __device__ void operator()() const { kernel(Parameter<index, Params>::value...); }
};

template <int resident, typename Call>
__global__ void __launch_bounds__(resident == 0 ? kMaxBlockSize : kBlockSize, std::max(resident, 1))
    entry(const int* skip, Call const __grid_constant__ call) {
  // The flag may be set at any moment, and all threads of a block must agree on it.
  if (skip == nullptr || !__syncthreads_or(*skip)) {
    call();
  }
}

template <auto kernel, int resident, typename... Params>
void launch_unless(const int* skip, cudaStream_t stream, Grid grid, const Params&... params) {
  using KernelCall = Call<kernel, std::index_sequence_for<Params...>, Params...>;
  static_assert(sizeof(KernelCall) <= 32740, "CUDA passes at most 32 KiB of parameters");
  if (grid.blocks == 0 || grid.blocks_y == 0) {
    return;
  }
  if (grid.blocks > INT32_MAX) {
    throw std::length_error("sparseloom: the input is too large for one CUDA launch");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks, grid.blocks_y);
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  check_status(
      cudaLaunchKernelEx(&config, entry<resident, KernelCall>, skip, KernelCall{{params}...}));
}

}  // namespace detail

/// Queues `kernel(params...)` on every thread of `grid`, which may be empty. A kernel whose
/// blocks have kBlockSize threads may ask for so few registers that `resident` of them share a
/// multiprocessor.
template <auto kernel, int resident = 0, typename... Params>
void launch(CudaContext& context, Grid grid, const Params&... params) {
  detail::launch_unless<kernel, resident>(context.flag.is_set, context.stream, grid, params...);
}

/// For a kernel that is safe on any indices, and whose result is needed even after a fault.
template <auto kernel, typename... Params>
void launch_despite_faults(CudaContext& context, Grid grid, const Params&... params) {
  detail::launch_unless<kernel, 0>(nullptr, context.stream, grid, params...);
}

}  // namespace sparseloom::cuda
