// Neighbouring lanes take neighbouring heads, then neighbouring entries of the union, so both
// inputs are read in order. Each thread takes several entries, whose loads are in flight together.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/reduce.cuh"
#include "csrc/sparse/merge_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// Where an entry's values start in one array, if it has them.
struct Place {
  bool exists;
  int64_t start;
};

/// One input's half of a PlanBlock.
struct alignas(kPackBytes) Word {
  static constexpr int kEntries = 32;

  uint64_t start;
  uint32_t bits;

  /// One that points outside its input is empty, so a damaged plan does no harm.
  __device__ static Word of(uint64_t bits, uint64_t start, bool is_upper, uint64_t nnz) {
    const auto lower = static_cast<uint32_t>(bits);
    Word word = is_upper ? Word{start + __popc(lower), static_cast<uint32_t>(bits >> kEntries)}
                         : Word{start, lower};
    const bool is_inside = word.start <= nnz && word.start + __popc(word.bits) <= nnz;
    word.bits = is_inside ? word.bits : 0;
    return word;
  }
};

/// A block's part of the plan, decoded once into shared memory. Knowing that there is one head
/// leaves registers for more steps.
template <bool one_head>
class Replay {
 public:
  static constexpr int kSteps = one_head ? 8 : 4;

  static Grid grid(const MergeInputs& inputs) {
    return grid_for(ceil_div(inputs.nnz << lane_bits(inputs.heads), kSteps));
  }

  /// The whole block must call this.
  __device__ Replay(const MergeInputs& inputs, int head_bits)
      : heads_(one_head ? 1 : inputs.heads), width_bits_(one_head ? 0 : head_bits) {
    const int entries = kSteps * kBlockSize >> width_bits_;
    first_ = int64_t{blockIdx.x} * entries;
    count_ = static_cast<int>(std::min<int64_t>(inputs.nnz - first_, entries));
    if (const int offset = threadIdx.x * Word::kEntries; offset < entries) {
      const uint64_t entry = first_ + offset;
      const PlanBlock block =
          offset < count_ ? inputs.plan[entry / PlanBlock::kEntries] : PlanBlock{};
      const bool is_upper = entry % PlanBlock::kEntries != 0;
      words()[threadIdx.x] = {Word::of(block.in_a, block.a_start, is_upper, inputs.a_nnz),
                              Word::of(block.in_b, block.b_start, is_upper, inputs.b_nnz)};
    }
    __syncthreads();
  }

  template <typename Body>
  __device__ void for_each_head(const Body& body) const {
    const int width = 1 << width_bits_;
#pragma unroll 1
    for (int64_t head = threadIdx.x & (width - 1); head < heads_; head += width) {
      body(head);
    }
  }

  __device__ Place out(int step) const {
    return {static_cast<int>(entry(step)) < count_,
            (first_ + entry(0) + entry_step(step)) * heads_};
  }
  __device__ Place a(int step) const {
    return place(words()[entry(step) / Word::kEntries].a, step);
  }
  __device__ Place b(int step) const {
    return place(words()[entry(step) / Word::kEntries].b, step);
  }

 private:
  struct Words {
    Word a;
    Word b;
  };

  __device__ static Words* words() {
    __shared__ Words memory[kSteps * kBlockSize / Word::kEntries];
    return memory;
  }

  __device__ unsigned entry_step(int step) const { return step * kBlockSize >> width_bits_; }
  __device__ unsigned entry(int step) const {
    return (threadIdx.x >> width_bits_) + entry_step(step);
  }

  __device__ Place place(Word word, int step) const {
    const uint32_t own = 1U << entry(step) % Word::kEntries;
    const unsigned before = __popc(word.bits & (own - 1));
    return {(word.bits & own) != 0, static_cast<int64_t>(word.start + before) * heads_};
  }

  int64_t heads_;
  int width_bits_;
  int64_t first_;
  int count_;
};

template <typename T>
__device__ Math<T> read_or_zero(const void* array, Place place, int64_t head) {
  return place.exists ? read<T>(array, place.start + head) : Math<T>(0);
}

template <typename T>
__device__ void write_if_present(void* array, Place place, int64_t head, Math<T> value) {
  if (place.exists) {
    write<T>(array, place.start + head, value);
  }
}

template <typename T, bool one_head>
__device__ void merge(const MergeArgs& args, int head_bits) {
  using M = Math<T>;
  using W = Wrapping<T>;
  const MergeInputs& inputs = args.inputs;
  const auto alpha = static_cast<W>(inputs.op == MergeOp::Add ? read<M>(inputs.alpha, 0) : M(0));
  const auto beta = static_cast<W>(inputs.op == MergeOp::Add ? read<M>(inputs.beta, 0) : M(0));
  const Replay<one_head> replay(inputs, head_bits);
  constexpr int kSteps = Replay<one_head>::kSteps;
  replay.for_each_head([&](int64_t head) {
    M a[kSteps];
    M b[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a[step] = read_or_zero<T>(inputs.a, replay.a(step), head);
      b[step] = read_or_zero<T>(inputs.b, replay.b(step), head);
    }
    const auto write_all = [&](const auto& combine) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        write_if_present<T>(args.out, replay.out(step), head, combine(step));
      }
    };
    if (inputs.op == MergeOp::Add) {
      write_all([&](int i) {
        return static_cast<M>((replay.a(i).exists ? alpha * static_cast<W>(a[i]) : 0) +
                              (replay.b(i).exists ? beta * static_cast<W>(b[i]) : 0));
      });
    } else if (inputs.op == MergeOp::Maximum) {
      write_all([&](int i) { return extremum<MergeOp::Maximum>(a[i], b[i]); });
    } else {
      write_all([&](int i) { return extremum<MergeOp::Minimum>(a[i], b[i]); });
    }
  });
}

/// `block_sums` is `[2, blocks]`, and is written only if the factors need gradients.
template <typename T, bool one_head>
__device__ void merge_backward(const MergeBackwardArgs& args, int head_bits, Math<T>* block_sums) {
  using M = Math<T>;
  const MergeInputs& inputs = args.inputs;
  const bool adds = inputs.op == MergeOp::Add;
  const M alpha = adds ? read<M>(inputs.alpha, 0) : 0;
  const M beta = adds ? read<M>(inputs.beta, 0) : 0;
  M grad_alpha = 0;
  M grad_beta = 0;

  const Replay<one_head> replay(inputs, head_bits);
  constexpr int kSteps = Replay<one_head>::kSteps;
  replay.for_each_head([&](int64_t head) {
    M a[kSteps];
    M b[kSteps];
    M grads[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      grads[step] = read_or_zero<T>(args.grad_out, replay.out(step), head);
      a[step] = inputs.a == nullptr ? 0 : read_or_zero<T>(inputs.a, replay.a(step), head);
      b[step] = inputs.b == nullptr ? 0 : read_or_zero<T>(inputs.b, replay.b(step), head);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const M grad = grads[step];
      const Place in_a = replay.a(step);
      const Place in_b = replay.b(step);
      grad_alpha += in_a.exists ? grad * a[step] : 0;
      grad_beta += in_b.exists ? grad * b[step] : 0;
      write_if_present<T>(
          args.grad_a, in_a, head,
          adds ? alpha * grad : extremum_gradient(inputs.op, a[step], b[step], grad));
      write_if_present<T>(
          args.grad_b, in_b, head,
          adds ? beta * grad : extremum_gradient(inputs.op, b[step], a[step], grad));
    }
  });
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

template <typename T, bool one_head>
void launch_merge(const MergeArgs& args, CudaContext& context) {
  launch<merge<T, one_head>>(context, Replay<one_head>::grid(args.inputs), args,
                             lane_bits(args.inputs.heads));
}

template <typename T, bool one_head>
void launch_merge_backward(const MergeBackwardArgs& args, CudaContext& context) {
  const Grid grid = Replay<one_head>::grid(args.inputs);
  const int64_t factors = args.grad_factors == nullptr ? 0 : 2;
  auto* block_sums = context.scratch<Math<T>>(factors * grid.blocks);
  launch<merge_backward<T, one_head>>(context, grid, args, lane_bits(args.inputs.heads),
                                      block_sums);
  launch<sum_blocks<Math<T>>>(context, {factors, kMaxBlockSize}, block_sums, grid.blocks,
                              args.grad_factors);
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MergeArgs& args, CudaContext& context) {
  cuda::dispatch_all(args.inputs.dtype, [&]<typename T>() {
    args.inputs.heads == 1 ? cuda::launch_merge<T, true>(args, context)
                           : cuda::launch_merge<T, false>(args, context);
  });
}

template <>
void run_cuda(const MergeBackwardArgs& args, CudaContext& context) {
  cuda::dispatch_floating(args.inputs.dtype, [&]<typename T>() {
    args.inputs.heads == 1 ? cuda::launch_merge_backward<T, true>(args, context)
                           : cuda::launch_merge_backward<T, false>(args, context);
  });
}

}  // namespace sparseloom
