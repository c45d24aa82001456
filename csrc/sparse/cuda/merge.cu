// Neighbouring lanes take neighbouring heads, then neighbouring entries of the union, so both
// inputs are read in order. Each thread takes kSteps entries, whose loads are in flight together.
#include <sparseloom/sparse/merge_kernel.h>

#include <sparseloom/core/cuda/dtype.cuh>
#include <sparseloom/core/cuda/reduce.cuh>

namespace sparseloom {
namespace cuda {
namespace {

constexpr int kSteps = 4;
constexpr int64_t kAbsent = -1;

/// Where one entry's values start in each array, or kAbsent.
struct Sources {
  int64_t out = kAbsent;
  int64_t a = kAbsent;
  int64_t b = kAbsent;
};

/// A place outside its input counts as absent, so a damaged plan does no harm.
__device__ int64_t source(uint64_t bits, uint64_t start, int bit, uint64_t nnz, int64_t heads) {
  const uint64_t entry = start + __popcll(bits & ((uint64_t{1} << bit) - 1));
  return (bits >> bit & 1) != 0 && entry < nnz ? static_cast<int64_t>(entry) * heads : kAbsent;
}

__device__ void find_sources(Sources (&sources)[kSteps], const MergeInputs& inputs, int64_t heads,
                             int width_bits) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int64_t position = (int64_t{blockIdx.x} * kSteps + step) * kBlockSize + threadIdx.x;
    const int64_t entry = position >> width_bits;
    if (entry < inputs.nnz) {
      const PlanBlock block = inputs.plan[entry / PlanBlock::kEntries];
      const int bit = static_cast<int>(entry % PlanBlock::kEntries);
      sources[step] = {entry * heads, source(block.in_a, block.a_start, bit, inputs.a_nnz, heads),
                       source(block.in_b, block.b_start, bit, inputs.b_nnz, heads)};
    }
  }
}

template <typename T>
__device__ Math<T> read_or_zero(const void* array, int64_t start, int64_t head) {
  return array != nullptr && start != kAbsent ? read<T>(array, start + head) : Math<T>(0);
}

Grid grid_of(const MergeInputs& inputs) {
  return grid_for(ceil_div(inputs.nnz << lane_bits(inputs.heads), kSteps));
}

/// Knowing that there is one head saves registers, so that more threads have loads in flight.
template <typename T, bool one_head>
__device__ void merge(const MergeArgs& args, int head_bits) {
  using M = Math<T>;
  using W = Wrapping<T>;
  const MergeInputs& inputs = args.inputs;
  const auto alpha = static_cast<W>(inputs.op == MergeOp::Add ? read<M>(inputs.alpha, 0) : M(0));
  const auto beta = static_cast<W>(inputs.op == MergeOp::Add ? read<M>(inputs.beta, 0) : M(0));
  const auto combine = [&](const Sources& sources, M a, M b) {
    switch (inputs.op) {
      case MergeOp::Add:
        return static_cast<M>((sources.a != kAbsent ? alpha * static_cast<W>(a) : 0) +
                              (sources.b != kAbsent ? beta * static_cast<W>(b) : 0));
      case MergeOp::Maximum:
        return extremum<MergeOp::Maximum>(a, b);
      default:
        return extremum<MergeOp::Minimum>(a, b);
    }
  };

  const int64_t heads = one_head ? 1 : inputs.heads;
  const int width_bits = one_head ? 0 : head_bits;
  Sources sources[kSteps];
  find_sources(sources, inputs, heads, width_bits);
  const int width = 1 << width_bits;
  for (int64_t head = threadIdx.x & (width - 1); head < heads; head += width) {
    M a[kSteps];
    M b[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a[step] = read_or_zero<T>(inputs.a, sources[step].a, head);
      b[step] = read_or_zero<T>(inputs.b, sources[step].b, head);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (sources[step].out != kAbsent) {
        write<T>(args.out, sources[step].out + head, combine(sources[step], a[step], b[step]));
      }
    }
  }
}

/// `block_sums` is `[2, blocks]`, and is written only if the factors need gradients.
template <typename T>
__device__ void merge_backward(const MergeBackwardArgs& args, int width_bits, Math<T>* block_sums) {
  using M = Math<T>;
  const MergeInputs& inputs = args.inputs;
  const bool adds = inputs.op == MergeOp::Add;
  const M alpha = adds ? read<M>(inputs.alpha, 0) : 0;
  const M beta = adds ? read<M>(inputs.beta, 0) : 0;
  M grad_alpha = 0;
  M grad_beta = 0;

  Sources sources[kSteps];
  find_sources(sources, inputs, inputs.heads, width_bits);
  const int width = 1 << width_bits;
  for (int64_t head = threadIdx.x & (width - 1); head < inputs.heads; head += width) {
    M a[kSteps];
    M b[kSteps];
    M grads[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a[step] = read_or_zero<T>(inputs.a, sources[step].a, head);
      b[step] = read_or_zero<T>(inputs.b, sources[step].b, head);
      grads[step] = read_or_zero<T>(args.grad_out, sources[step].out, head);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const M grad = grads[step];
      if (sources[step].a != kAbsent) {
        grad_alpha += grad * a[step];
        write<T>(args.grad_a, sources[step].a + head,
                 adds ? alpha * grad : extremum_gradient(inputs.op, a[step], b[step], grad));
      }
      if (sources[step].b != kAbsent) {
        grad_beta += grad * b[step];
        write<T>(args.grad_b, sources[step].b + head,
                 adds ? beta * grad : extremum_gradient(inputs.op, b[step], a[step], grad));
      }
    }
  }
  if (args.grad_factors != nullptr) {
    grad_alpha = block_reduce(grad_alpha, Sum());
    grad_beta = block_reduce(grad_beta, Sum());
    if (threadIdx.x == 0) {
      block_sums[blockIdx.x] = grad_alpha;
      block_sums[int64_t{gridDim.x} + blockIdx.x] = grad_beta;
    }
  }
}

/// One block for each factor.
template <typename M>
__device__ void sum_blocks(const M* block_sums, int64_t blocks, void* grad_factors) {
  M sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < blocks; i += blockDim.x) {
    sum += block_sums[blockIdx.x * blocks + i];
  }
  sum = block_reduce(sum, Sum());
  if (threadIdx.x == 0) {
    write<M>(grad_factors, blockIdx.x, sum);
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MergeArgs& args, CudaContext& context) {
  const cuda::Grid grid = cuda::grid_of(args.inputs);
  cuda::dispatch_all(args.inputs.dtype, [&]<typename T>() {
    if (args.inputs.heads == 1) {
      cuda::launch<cuda::merge<T, true>>(context, grid, args, 0);
    } else {
      cuda::launch<cuda::merge<T, false>>(context, grid, args, cuda::lane_bits(args.inputs.heads));
    }
  });
}

template <>
void run_cuda(const MergeBackwardArgs& args, CudaContext& context) {
  const cuda::Grid grid = cuda::grid_of(args.inputs);
  const int64_t factors = args.grad_factors == nullptr ? 0 : 2;
  cuda::dispatch_floating(args.inputs.dtype, [&]<typename T>() {
    using M = cuda::Math<T>;
    M* block_sums = context.scratch<M>(factors * grid.blocks);
    cuda::launch<cuda::merge_backward<T>>(context, grid, args, cuda::lane_bits(args.inputs.heads),
                                          block_sums);
    cuda::launch<cuda::sum_blocks<M>>(context, {factors, cuda::kMaxBlockSize}, block_sums,
                                      grid.blocks, args.grad_factors);
  });
}

}  // namespace sparseloom
