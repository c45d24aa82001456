// Rows are shared out as in rows.cuh, with a column for each head. A thread keeps its first
// kGroupSteps elements in registers, so only longer shares are read again.
#include <sparseloom/sparse/softmax_kernel.h>

#include <sparseloom/core/cuda/dtype.cuh>
#include <sparseloom/sparse/cuda/rows.cuh>

namespace sparseloom {
namespace cuda {
namespace {

/// Calls `body(element, where)` for each of the share's elements past those in registers. Loads are
/// issued several at a time, since one long row has few threads to hide their latency.
template <typename Load, typename Body>
__device__ void for_each_uncached(const Share& share, const Load& load, const Body& body) {
  constexpr int kBatch = 4;
  for (int64_t step = kGroupSteps; step < share.count; step += kBatch) {
    decltype(load(0)) elements[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (step + i < share.count) {
        elements[i] = load(share[step + i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (step + i < share.count) {
        body(elements[i], share[step + i]);
      }
    }
  }
}

template <typename T>
struct Softmax {
  using M = Math<T>;
  SoftmaxArgs args;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const Share share(team, row, tile, args.heads);
    const auto load = [&](int64_t i) { return read<T>(args.values, i); };

    M cached[kGroupSteps];
    M largest = -kInfinity<M>;
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      cached[step] = step < share.count ? load(share[step]) : -kInfinity<M>;
      largest = Max()(largest, cached[step]);
    }
    for_each_uncached(share, load, [&](M x, int64_t) { largest = Max()(largest, x); });
    const M shift = softmax_shift(team.reduce(largest, Max()));

    // NaN and plus infinity both make the total NaN.
    M total = 0;
#pragma unroll
    for (M& x : cached) {
      const M power = std::exp(x - shift);
      total += power;
      x = args.log ? x - shift : power;
    }
    for_each_uncached(share, load, [&](M x, int64_t) { total += std::exp(x - shift); });
    total = team.reduce(total, Sum());

    const M normalizer = total == 0 ? 0 : args.log ? std::log(total) : 1 / total;
    const auto finish = [&](M x, int64_t i) {
      write<T>(args.out, i, args.log ? x - normalizer : x * normalizer);
    };
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      if (step < share.count) {
        finish(cached[step], share[step]);
      }
    }
    for_each_uncached(share, load, [&](M x, int64_t i) {
      finish(args.log ? x - shift : std::exp(x - shift), i);
    });
  }
};

template <typename T>
struct SoftmaxBackward {
  using M = Math<T>;
  struct Element {
    M out;
    M grad;
  };
  SoftmaxBackwardArgs args;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const Share share(team, row, tile, args.heads);
    const auto load = [&](int64_t i) {
      return Element{read<T>(args.out, i), read<T>(args.grad_out, i)};
    };
    M total = 0;
    int has_mass = 0;
    const auto add = [&](Element element, int64_t) {
      total += args.log ? element.grad : element.grad * element.out;
      has_mass |= element.out != -kInfinity<M>;
    };

    Element cached[kGroupSteps];
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      cached[step] = step < share.count ? load(share[step]) : Element{args.log ? -kInfinity<M> : 0};
      add(cached[step], 0);
    }
    for_each_uncached(share, load, add);
    total = team.reduce(total, Sum());
    if (args.log) {
      has_mass = team.reduce(has_mass, Sum());
    }

    const auto finish = [&](Element element, int64_t i) {
      const M grad = !args.log  ? element.out * (element.grad - total)
                     : has_mass ? element.grad - std::exp(element.out) * total
                                : 0;
      write<T>(args.grad_values, i, grad);
    };
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      if (step < share.count) {
        finish(cached[step], share[step]);
      }
    }
    for_each_uncached(share, load, finish);
  }
};

template <template <typename> typename Op, typename Args>
void run_on_rows(const Args& args, CudaContext& context) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    for_each_row(context, args.crow, args.rows, args.nnz, tiling_for(args.heads), Op<T>{args});
  });
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const SoftmaxArgs& args, CudaContext& context) {
  cuda::run_on_rows<cuda::Softmax>(args, context);
}

template <>
void run_cuda(const SoftmaxBackwardArgs& args, CudaContext& context) {
  cuda::run_on_rows<cuda::SoftmaxBackward>(args, context);
}

}  // namespace sparseloom
