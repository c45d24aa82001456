// See gather.cuh for how threads divide the work. Each slice of a team runs its own online softmax,
// and the slices are rescaled to a common shift at the end.
#include <sparseloom/sparse/attention_kernel.h>

#include <numeric>
#include <sparseloom/sparse/cuda/gather.cuh>

namespace sparseloom {
namespace cuda {
namespace {

/// The scores of the entries at hand, with minus infinity for absent ones.
template <typename T, int pack, bool is_block>
__device__ Pack<Math<T>, kGatherSize> scores_of(const AttentionInputs& inputs,
                                                const Gather<T, pack, is_block>& gather) {
  auto scores = gather.dots(inputs.q, inputs.k, inputs.key_dim);
#pragma unroll
  for (int i = 0; i < kGatherSize; ++i) {
    scores[i] *= static_cast<Math<T>>(inputs.scale);
    if (!gather.has(i)) {
      scores[i] = -kInfinity<Math<T>>;
    } else if (inputs.bias != nullptr) {
      scores[i] += read<T>(inputs.bias, gather.element(gather.entry(i)));
    }
  }
  return scores;
}

/// `probability` after dropout, or 0 for an absent entry.
template <typename T, int pack, bool is_block>
__device__ Math<T> kept(const AttentionInputs& inputs, const Gather<T, pack, is_block>& gather,
                        int i, Math<T> probability) {
  const bool keep =
      gather.has(i) && (inputs.keep == nullptr || inputs.keep[gather.element(gather.entry(i))]);
  return keep ? probability * static_cast<Math<T>>(inputs.keep_scale) : 0;
}

struct Attention {
  AttentionArgs args;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    M largest = -kInfinity<M>;
    M total = 0;
    Pack<M, pack> sums{};
    while (gather.advance()) {
      auto weights = scores_of(inputs, gather);
      const M previous = largest;
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        largest = Max()(largest, weights[i]);
      }
      const M shift = softmax_shift(largest);
      const M decay = std::exp(previous - shift);
      total *= decay;
#pragma unroll
      for (int j = 0; j < pack; ++j) {
        sums[j] *= decay;
      }
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        const M power = std::exp(weights[i] - shift);
        total += power;
        weights[i] = kept(inputs, gather, i, power);
      }
      gather.accumulate(sums, weights, inputs.v, inputs.value_dim);
    }

    const Team<is_block> team = gather.team();
    const M shift = softmax_shift(team.reduce(largest, Max()));
    const M decay = std::exp(largest - shift);
    total = team.reduce(total * decay, Sum());
    const M factor = total == 0 ? 0 : 1 / total;
    gather.store(args.out, inputs.value_dim, sums, decay * factor);
    if (gather.has_vector() && gather.leads_head() && team.slice() == 0) {
      const int64_t place = gather.row() * 2 * inputs.heads + gather.head();
      write<M>(args.normalizers, place, shift);
      write<M>(args.normalizers, place + inputs.heads, factor);
    }
  }
};

struct AttentionBackward {
  AttentionBackwardArgs args;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    const int64_t place = gather.row() * 2 * inputs.heads + gather.head();
    const M shift = gather.has_vector() ? read<M>(args.normalizers, place) : 0;
    const M factor = gather.has_vector() ? read<M>(args.normalizers, place + inputs.heads) : 0;
    const M mean_grad = gather.own_dot(args.grad_out, args.out, inputs.value_dim);

    Pack<M, pack> sums{};
    while (gather.advance()) {
      const auto scores = scores_of(inputs, gather);
      const auto grad_weights = gather.dots(args.grad_out, inputs.v, inputs.value_dim);
      Pack<M, kGatherSize> grad_scores{};
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        if (gather.has(i)) {
          const M probability = std::exp(scores[i] - shift) * factor;
          const M weight = kept(inputs, gather, i, probability);
          grad_scores[i] = probability * (kept(inputs, gather, i, grad_weights[i]) - mean_grad);
          if (gather.leads_head()) {
            write<T>(args.weights, gather.element(gather.entry(i)), weight);
            write<T>(args.grad_scores, gather.element(gather.entry(i)), grad_scores[i]);
          }
        }
      }
      gather.accumulate(sums, grad_scores, inputs.k, inputs.key_dim);
    }
    gather.store(args.grad_q, inputs.key_dim, sums, static_cast<M>(inputs.scale));
  }
};

/// `op` writes vectors of `out_dim`; `aligned` is about its operands other than the inputs.
template <typename Op>
void run_on_rows(CudaContext& context, const Op& op, int64_t out_dim, bool aligned) {
  const AttentionInputs& inputs = op.args.inputs;
  aligned = aligned && are_aligned(inputs.q, inputs.k, inputs.v);
  const int64_t common_dim = std::gcd(inputs.key_dim, inputs.value_dim);
  dispatch_packs(inputs.dtype, aligned, common_dim, [&]<typename T, int pack>() {
    const int64_t dim = std::max(inputs.key_dim, inputs.value_dim);
    gather_rows<T, pack>(context, inputs.pattern, feature_layout(inputs.heads, dim, out_dim, pack),
                         op);
  });
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const AttentionArgs& args, CudaContext& context) {
  cuda::run_on_rows(context, cuda::Attention{args}, args.inputs.value_dim,
                    cuda::are_aligned(args.out));
}

template <>
void run_cuda(const AttentionBackwardArgs& args, CudaContext& context) {
  cuda::run_on_rows(context, cuda::AttentionBackward{args}, args.inputs.key_dim,
                    cuda::are_aligned(args.out, args.grad_out, args.grad_q));
}

}  // namespace sparseloom
