// See gather.cuh for how threads divide the work. Each slice of a team runs its own online softmax,
// and the slices are rescaled to a common shift at the end.
#include <numeric>

#include "csrc/sparse/attention_kernel.h"
#include "csrc/sparse/cuda/gather_rows.cuh"

namespace sparseloom {
namespace cuda {
namespace {

/// The bias and the dropout of the entries at hand.
template <typename Gather>
class Extras {
  using T = typename Gather::T;
  using M = Math<T>;

 public:
  /// `order` is null unless `gather` walks the transpose.
  __device__ Extras(const AttentionInputs& inputs, const Gather& gather, Indices order)
      : inputs_(inputs) {
#pragma unroll
    for (int i = 0; i < Gather::kEntries; ++i) {
      keep_[i] = gather.has(i);
    }
    if (inputs.bias == nullptr && inputs.keep == nullptr) {
      return;
    }
    const auto places = gather.places(order);
    const auto place = [&](int i) { return places[i]; };
    if (inputs.bias != nullptr) {
      bias_ = gather.template numbers<T>(inputs.bias, place);
    }
    if (inputs.keep != nullptr) {
      keep_ = gather.template numbers<bool>(inputs.keep, place);
    }
  }

  __device__ M score(int i, M dot) const { return dot * static_cast<M>(inputs_.scale) + bias_[i]; }

  /// `value` after dropout, or 0 for an absent entry.
  __device__ M kept(int i, M value) const {
    return keep_[i] != 0 ? value * static_cast<M>(inputs_.keep_scale) : 0;
  }

 private:
  const AttentionInputs& inputs_;
  typename Gather::Numbers bias_{};
  typename Gather::Numbers keep_;
};

struct Attention {
  template <typename Form>
  static constexpr int kEntries = Form::kIsLight ? 4 : 2;
  template <typename Form>
  static constexpr int kResidentRows = 2;
  static constexpr Join kJoin = Join::Once;
  AttentionArgs args;

  template <typename Gather>
  __device__ void operator()(Gather& gather) const {
    using T = typename Gather::T;
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    const auto q = gather.own(inputs.q, inputs.key_dim);
    M largest = -kInfinity<M>;
    M total = 0;
    typename Gather::Features sums{};
    while (gather.advance()) {
      const auto k = gather.others(inputs.k, inputs.key_dim);
      const auto v = gather.others(inputs.v, inputs.value_dim);
      const Extras<Gather> extras(inputs, gather, Indices{});
      auto weights = gather.dots(q, k);
      const M previous = largest;
#pragma unroll
      for (int i = 0; i < Gather::kEntries; ++i) {
        weights[i] = gather.has(i) ? extras.score(i, weights[i]) : -kInfinity<M>;
        largest = Max()(largest, weights[i]);
      }
      const M shift = softmax_shift(largest);
      const M decay = std::exp(previous - shift);
      total *= decay;
#pragma unroll
      for (int j = 0; j < Gather::kPack; ++j) {
        sums[j] *= decay;
      }
#pragma unroll
      for (int i = 0; i < Gather::kEntries; ++i) {
        const M power = std::exp(weights[i] - shift);
        total += power;
        weights[i] = extras.kept(i, power);
      }
      gather.accumulate(sums, weights, v);
    }

    const auto team = gather.team();
    SoftmaxSums<M, 1 + Gather::kPack> row{largest, {total}};
#pragma unroll
    for (int j = 0; j < Gather::kPack; ++j) {
      row.sums[1 + j] = sums[j];
    }
    row = row.merged(team);
    if (!row.join(team)) {
      return;
    }
    const M factor = row.sums[0] == 0 ? 0 : 1 / row.sums[0];
    gather.store_row(args.out, inputs.value_dim, &row.sums[1], factor);
    if (gather.has_vector() && gather.leads_head() && team.slice() == 0) {
      const int64_t place = gather.row() * 2 * inputs.heads + gather.head();
      write<M>(args.normalizers, place, softmax_shift(row.largest));
      write<M>(args.normalizers, place + inputs.heads, factor);
    }
  }
};

/// `grad_out[i] . out[i]` for each row and head, which is dL/dp averaged with the weights p.
struct MeanGradients {
  template <typename Form>
  static constexpr int kEntries = 1;
  template <typename Form>
  static constexpr int kResidentRows = 4;
  static constexpr Join kJoin = Join::Nothing;
  AttentionBackwardArgs args;
  void* mean_grads;

  template <typename Gather>
  __device__ void operator()(Gather& gather) const {
    using T = typename Gather::T;
    const int64_t dim = args.inputs.value_dim;
    const Math<T> mean = gather.dot(gather.own(args.grad_out, dim), gather.own(args.out, dim), dim);
    if (gather.has_vector() && gather.leads_head() && gather.team().slice() == 0) {
      write<Math<T>>(mean_grads, gather.row() * args.inputs.heads + gather.head(), mean);
    }
  }
};

struct AttentionBackward {
  template <typename Form>
  static constexpr int kEntries = Form::kIsHeavy ? 1 : 2;
  template <typename Form>
  static constexpr int kResidentRows = 2;
  static constexpr Join kJoin = Join::Once;
  AttentionBackwardArgs args;
  const void* mean_grads;
  void* grad_scores;

  template <typename Gather>
  __device__ void operator()(Gather& gather) const {
    using T = typename Gather::T;
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    const auto k = gather.own(inputs.k, inputs.key_dim);
    const auto v = gather.own(inputs.v, inputs.value_dim);
    typename Gather::Features grad_k{};
    typename Gather::Features grad_v{};
    while (gather.advance()) {
      const auto q = gather.others(inputs.q, inputs.key_dim);
      const auto grad_out = gather.others(args.grad_out, inputs.value_dim);
      const auto query = [&](int i) { return gather.other(i); };
      const auto shift = [&](int i) { return 2 * query(i) - gather.head(); };
      const auto factor = [&](int i) { return shift(i) + inputs.heads; };
      const auto shifts = gather.template numbers<M>(args.normalizers, shift);
      const auto factors = gather.template numbers<M>(args.normalizers, factor);
      const auto means = gather.template numbers<M>(mean_grads, query);
      const Extras<Gather> extras(inputs, gather, args.order);

      auto weights = gather.dots(k, q);
      auto grads = gather.dots(v, grad_out);
#pragma unroll
      for (int i = 0; i < Gather::kEntries; ++i) {
        const M probability = std::exp(extras.score(i, weights[i]) - shifts[i]) * factors[i];
        weights[i] = extras.kept(i, probability);
        grads[i] = gather.has(i) ? probability * (extras.kept(i, grads[i]) - means[i]) : 0;
      }
      gather.accumulate(grad_k, grads, q);
      gather.accumulate(grad_v, weights, grad_out);
      const auto places = gather.places(args.order);
      gather.template store<M>(grad_scores, places, grads);
      if (args.grad_bias != nullptr) {
        gather.template store<T>(args.grad_bias, places, grads);
      }
    }
    gather.store_total(args.grad_k, inputs.key_dim, grad_k, static_cast<M>(inputs.scale));
    gather.store_total(args.grad_v, inputs.value_dim, grad_v, 1, /*slot=*/1);
  }
};

/// `aligned` is about the operands other than the inputs.
Operands operands_of(const AttentionInputs& inputs, int64_t out_dim, bool aligned) {
  return {inputs.dtype,
          inputs.heads,
          std::max(inputs.key_dim, inputs.value_dim),
          out_dim,
          std::gcd(inputs.key_dim, inputs.value_dim),
          aligned && are_aligned(inputs.q, inputs.k, inputs.v)};
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const AttentionArgs& args, CudaContext& context) {
  const AttentionInputs& inputs = args.inputs;
  cuda::gather_rows(context, inputs.pattern,
                    cuda::operands_of(inputs, inputs.value_dim, cuda::are_aligned(args.out)),
                    cuda::Attention{args});
}

template <>
void run_cuda(const AttentionBackwardArgs& args, CudaContext& context) {
  const AttentionInputs& inputs = args.inputs;
  const int64_t dim = std::max(inputs.key_dim, inputs.value_dim);
  const bool aligned = cuda::are_aligned(args.out, args.grad_out, args.grad_k, args.grad_v);
  cuda::dispatch_floating(inputs.dtype, [&]<typename T>() {
    void* grad_scores = context.scratch<cuda::Math<T>>(inputs.pattern.nnz * inputs.heads);
    void* mean_grads = context.scratch<cuda::Math<T>>(inputs.pattern.flat_rows() * inputs.heads);
    cuda::gather_rows(context, inputs.pattern, cuda::operands_of(inputs, /*out_dim=*/0, aligned),
                      cuda::MeanGradients{args, mean_grads});
    cuda::gather_rows(context, args.transposed, cuda::operands_of(inputs, dim, aligned),
                      cuda::AttentionBackward{args, mean_grads, grad_scores});
    if (inputs.key_dim > 0) {
      run_cuda(args.second_pass(grad_scores), context);
    }
  });
}

}  // namespace sparseloom
