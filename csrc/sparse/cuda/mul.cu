// The values are one flat array, cut into equal tiles whatever the runs are. A block takes a tile.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/reduce.cuh"
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/mul_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

constexpr int kPacksPerThread = 4;
constexpr int64_t kSumTile = 4096;

/// The run that holds `element`, which is one of those from `low` to `high` inclusive.
__device__ int64_t run_of(const Runs& runs, int64_t element, int64_t low, int64_t high) {
  return partition_point(low, high, [&](int64_t run) { return runs.start(run + 1) <= element; });
}

template <typename T, int pack>
__device__ void multiply(const MulArgs& args) {
  constexpr int64_t kTile = int64_t{kBlockSize} * kPacksPerThread * pack;
  const Runs& runs = args.runs;
  const int64_t begin = blockIdx.x * kTile;
  const int64_t end = std::min(begin + kTile, runs.nnz * runs.heads);
  const int64_t first_run = run_of(runs, begin, 0, runs.count - 1);
  const int64_t last_run = run_of(runs, end - 1, first_run, runs.count - 1);
  const auto product = [&](T value, Math<T> factor) {
    return static_cast<T>(static_cast<Wrapping<T>>(value) * static_cast<Wrapping<T>>(factor));
  };
  const auto* values = static_cast<const T*>(args.values);
  const auto* factors = static_cast<const Math<T>*>(args.factors);
  auto* out = static_cast<T*>(args.out);

  if (first_run != last_run || end - begin < kTile) {
    for (int64_t i = begin + threadIdx.x; i < end; i += kBlockSize) {
      out[i] = product(values[i], factors[run_of(runs, i, first_run, last_run)]);
    }
    return;
  }
  const Math<T> factor = factors[first_run];
  const int64_t first = begin + threadIdx.x * pack;
  Pack<T, pack> packs[kPacksPerThread];
#pragma unroll
  for (int step = 0; step < kPacksPerThread; ++step) {
    packs[step] = load_pack<pack>(values + first + step * kBlockSize * pack);
  }
#pragma unroll
  for (int step = 0; step < kPacksPerThread; ++step) {
#pragma unroll
    for (int j = 0; j < pack; ++j) {
      packs[step][j] = product(packs[step][j], factor);
    }
    store_pack(out + first + step * kBlockSize * pack, packs[step]);
  }
}

template <typename T, int pack>
void launch_multiply(const MulArgs& args, CudaContext& context) {
  const int64_t elements = args.runs.nnz * args.runs.heads;
  launch<multiply<T, pack>>(context, grid_for(ceil_div(elements, kPacksPerThread * pack)), args);
}

/// This thread's part of the block's sum over [begin, end).
template <typename T>
__device__ Math<T> partial_dot(const MulBackwardArgs& args, int64_t begin, int64_t end) {
  Math<T> sum = 0;
#pragma unroll 8
  for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) {
    sum += read<T>(args.values, i) * read<T>(args.grad_out, i);
  }
  return sum;
}

template <typename T>
__device__ void sum_tiles(const MulBackwardArgs& args, Math<T>* tile_sums) {
  const int64_t begin = blockIdx.x * kSumTile;
  const Math<T> sum = block_reduce(partial_dot<T>(args, begin, begin + kSumTile), Sum());
  if (threadIdx.x == 0) {
    tile_sums[blockIdx.x] = sum;
  }
}

/// A block takes a run: the sums of the tiles wholly inside it, and the elements on either side.
template <typename T>
__device__ void sum_runs(const MulBackwardArgs& args, const Math<T>* tile_sums) {
  const int64_t run = blockIdx.x;
  const int64_t begin = args.runs.start(run);
  const int64_t end = args.runs.start(run + 1);
  const int64_t inner_begin = std::min(ceil_div(begin, kSumTile) * kSumTile, end);
  const int64_t inner_end = std::max(end / kSumTile * kSumTile, inner_begin);
  Math<T> sum = partial_dot<T>(args, begin, inner_begin) + partial_dot<T>(args, inner_end, end);
  for (int64_t tile = inner_begin / kSumTile + threadIdx.x; tile < inner_end / kSumTile;
       tile += blockDim.x) {
    sum += tile_sums[tile];
  }
  sum = block_reduce(sum, Sum());
  if (threadIdx.x == 0) {
    write<Math<T>>(args.grad_factors, run, sum);
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MulArgs& args, CudaContext& context) {
  cuda::dispatch_all(args.dtype, [&]<typename T>() {
    if (cuda::are_aligned(args.values, args.out)) {
      cuda::launch_multiply<T, cuda::kPackSize<T>>(args, context);
    } else {
      cuda::launch_multiply<T, 1>(args, context);
    }
  });
}

template <>
void run_cuda(const MulBackwardArgs& args, CudaContext& context) {
  const int64_t elements = args.runs.nnz * args.runs.heads;
  const int64_t whole_tiles = elements / cuda::kSumTile;
  const bool short_runs = elements < args.runs.count * cuda::kBlockSize;
  const cuda::Grid run_grid{args.runs.count, short_runs ? cuda::kWarpSize : cuda::kBlockSize};
  cuda::dispatch_floating(args.dtype, [&]<typename T>() {
    auto* tile_sums = context.scratch<cuda::Math<T>>(whole_tiles);
    cuda::launch<cuda::sum_tiles<T>>(context, {whole_tiles}, args, tile_sums);
    cuda::launch<cuda::sum_runs<T>>(context, run_grid, args, tile_sums);
  });
}

}  // namespace sparseloom
