// One head is cut into windows (map_windows.cuh). With several, rows are shared out as in rows.cuh,
// with a column for each head; a thread keeps its first kGroupSteps elements in registers, so only
// longer shares are read again.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/sparse/cuda/map_windows.cuh"
#include "csrc/sparse/softmax_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// Calls `body(element, where)` for each of the share's elements past those in registers. Loads are
/// issued several at a time, since one long row has few threads to hide their latency.
template <typename Load, typename Body>
__device__ void for_each_uncached(const Share& share, const Load& load, const Body& body) {
  constexpr int kBatch = 4;
#pragma unroll 1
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

template <typename T, bool log>
struct Softmax {
  using M = Math<T>;
  using Values = typename Window<M>::Values;
  static constexpr int kResidentWindows = kResident<T, 4>;
  static constexpr Join kJoin = Join::EachPart;
  SoftmaxArgs args;

  __device__ static M normalizer_of(M total) {
    return total == 0 ? 0 : log ? std::log(total) : 1 / total;
  }
  /// `x` is a shifted score with `log`, and else its power.
  __device__ static M normalized(M x, M normalizer) {
    return log ? x - normalizer : x * normalizer;
  }

  __device__ Values operator()(const Window<M>& window, const std::array<Values, 1>& inputs) const {
    Values x = inputs[0];
    const Values shifts = window.reduce(x, Max(), -kInfinity<M>, softmax_shift<M>);
    Values powers;
#pragma unroll
    for (int i = 0; i < Window<M>::kSteps; ++i) {
      x[i] -= shifts[i];
      powers[i] = std::exp(x[i]);
    }
    const Values normalizers = window.reduce(powers, Sum(), 0, normalizer_of);
#pragma unroll
    for (int i = 0; i < Window<M>::kSteps; ++i) {
      x[i] = normalized(log ? x[i] : powers[i], normalizers[i]);
    }
    return x;
  }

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
    largest = team.reduce(largest, Max());
    M shift = softmax_shift(largest);

    // NaN and plus infinity both make the total NaN.
    M total = 0;
#pragma unroll
    for (M& x : cached) {
      const M power = std::exp(x - shift);
      total += power;
      x = log ? x - shift : power;
    }
    for_each_uncached(share, load, [&](M x, int64_t) { total += std::exp(x - shift); });
    total = team.reduce(total, Sum());

    if (team.is_split()) {
      SoftmaxSums<M, 1> whole{largest, {total}};
      if (!whole.join(team)) {
        return;
      }
      shift = softmax_shift(whole.largest);
      total = whole.sums[0];
#pragma unroll
      for (int step = 0; step < kGroupSteps; ++step) {
        const M x = step < share.count ? load(share[step]) - shift : 0;
        cached[step] = log ? x : std::exp(x);
      }
    }

    const M normalizer = normalizer_of(total);
    const auto finish = [&](M x, int64_t i) { write<T>(args.out, i, normalized(x, normalizer)); };
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      if (step < share.count) {
        finish(cached[step], share[step]);
      }
    }
    for_each_uncached(share, load,
                      [&](M x, int64_t i) { finish(log ? x - shift : std::exp(x - shift), i); });
  }
};

template <typename T, bool log>
struct SoftmaxBackward {
  using M = Math<T>;
  using Values = typename Window<M>::Values;
  struct Element {
    M out;
    M grad;
  };
  static constexpr int kResidentWindows = kResident<T, (log ? 2 : 3)>;
  static constexpr Join kJoin = Join::EachPart;
  SoftmaxBackwardArgs args;

  __device__ static M term(Element element) {
    return log ? element.grad : element.grad * element.out;
  }
  __device__ static M gradient(Element element, M total, bool has_mass) {
    return !log       ? element.out * (element.grad - total)
           : has_mass ? element.grad - std::exp(element.out) * total
                      : 0;
  }

  __device__ Values operator()(const Window<M>& window, const std::array<Values, 2>& inputs) const {
    const auto& [out, grad] = inputs;
    Values x;
    unsigned has_mass = 0;  // a bit for each entry
    if constexpr (log) {
#pragma unroll
      for (int i = 0; i < Window<M>::kSteps; ++i) {
        x[i] = out[i] != -kInfinity<M>;
      }
      x = window.reduce(x, Max(), 0);
#pragma unroll
      for (int i = 0; i < Window<M>::kSteps; ++i) {
        has_mass |= (x[i] != 0) << i;
      }
    }
#pragma unroll
    for (int i = 0; i < Window<M>::kSteps; ++i) {
      x[i] = term({out[i], grad[i]});
    }
    x = window.reduce(x, Sum(), 0);
#pragma unroll
    for (int i = 0; i < Window<M>::kSteps; ++i) {
      x[i] = gradient({out[i], grad[i]}, x[i], has_mass >> i & 1);
    }
    return x;
  }

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const Share share(team, row, tile, args.heads);
    const auto load = [&](int64_t i) {
      return Element{read<T>(args.out, i), read<T>(args.grad_out, i)};
    };
    M total = 0;
    int has_mass = 0;
    const auto add = [&](Element element, int64_t) {
      total += term(element);
      has_mass |= element.out != -kInfinity<M>;
    };

    Element cached[kGroupSteps];
#pragma unroll
    for (int step = 0; step < kGroupSteps; ++step) {
      cached[step] = step < share.count ? load(share[step]) : Element{log ? -kInfinity<M> : 0};
      add(cached[step], 0);
    }
    for_each_uncached(share, load, add);
    total = team.reduce(total, Sum());
    if constexpr (log) {
      has_mass = team.reduce(has_mass, Sum());
      team.join_sums(has_mass, /*slot=*/1);
    }
    if (!team.join_sums(total)) {
      return;
    }

    const auto finish = [&](Element element, int64_t i) {
      write<T>(args.grad_values, i, gradient(element, total, has_mass));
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

template <template <typename, bool> typename Op, typename Args, size_t inputs>
void run_on_rows(CudaContext& context, const Args& args,
                 const std::array<const void*, inputs>& sources, void* destination) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    const auto run = [&](const auto& op) {
      if (args.heads == 1) {
        map_windows<T>(context, args.crow, args.rows, args.nnz, sources, destination, op);
      } else {
        for_each_row(context, args.crow, args.rows, args.nnz, tiling_for(args.heads), op);
      }
    };
    args.log ? run(Op<T, true>{args}) : run(Op<T, false>{args});
  });
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const SoftmaxArgs& args, CudaContext& context) {
  cuda::run_on_rows<cuda::Softmax>(context, args, std::array{args.values}, args.out);
}

template <>
void run_cuda(const SoftmaxBackwardArgs& args, CudaContext& context) {
  cuda::run_on_rows<cuda::SoftmaxBackward>(context, args, std::array{args.out, args.grad_out},
                                           args.grad_values);
}

}  // namespace sparseloom
