// See gather.cuh for how threads divide the work. Each slice of a team runs its own online softmax,
// and the slices are rescaled to a common shift at the end.
#include <sparseloom/sparse/attention_kernel.h>

#include <numeric>
#include <sparseloom/sparse/cuda/gather.cuh>

namespace sparseloom {
namespace cuda {
namespace {

/// What forward and backward read for the entries at hand.
template <typename T, int pack, bool is_block>
class Entries {
  using M = Math<T>;

 public:
  /// `order` is null unless `gather` walks the transpose.
  __device__ Entries(const AttentionInputs& inputs, const Gather<T, pack, is_block>& gather,
                     Indices order)
      : inputs_(inputs), gather_(gather), order_(order) {}

  /// With minus infinity for absent entries.
  __device__ Pack<M, kGatherSize> scores(const void* own, const void* other) const {
    auto scores = gather_.dots(own, other, inputs_.key_dim);
#pragma unroll
    for (int i = 0; i < kGatherSize; ++i) {
      scores[i] *= static_cast<M>(inputs_.scale);
      if (!gather_.has(i)) {
        scores[i] = -kInfinity<M>;
      } else if (inputs_.bias != nullptr) {
        scores[i] += read<T>(inputs_.bias, gather_.element(i, order_));
      }
    }
    return scores;
  }

  /// `value` after dropout, or 0 for an absent entry.
  __device__ M kept(int i, M value) const {
    const bool keep =
        gather_.has(i) && (inputs_.keep == nullptr || inputs_.keep[gather_.element(i, order_)]);
    return keep ? value * static_cast<M>(inputs_.keep_scale) : 0;
  }

 private:
  const AttentionInputs& inputs_;
  const Gather<T, pack, is_block>& gather_;
  Indices order_;
};

struct Attention {
  AttentionArgs args;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    const Entries<T, pack, is_block> entries(inputs, gather, Indices{});
    M largest = -kInfinity<M>;
    M total = 0;
    Pack<M, pack> sums{};
    while (gather.advance()) {
      auto weights = entries.scores(inputs.q, inputs.k);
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
        weights[i] = entries.kept(i, power);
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

/// `grad_out[i] . out[i]` for each row and head, which is dL/dp averaged with the weights p.
struct MeanGradients {
  AttentionBackwardArgs args;
  void* mean_grads;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    const Math<T> mean = gather.own_dot(args.grad_out, args.out, args.inputs.value_dim);
    if (gather.has_vector() && gather.leads_head() && gather.team().slice() == 0) {
      write<Math<T>>(mean_grads, gather.row() * args.inputs.heads + gather.head(), mean);
    }
  }
};

struct AttentionBackward {
  AttentionBackwardArgs args;
  const void* mean_grads;
  void* grad_scores;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    using M = Math<T>;
    const AttentionInputs& inputs = args.inputs;
    const Entries<T, pack, is_block> entries(inputs, gather, args.order);
    Pack<M, pack> grad_k{};
    Pack<M, pack> grad_v{};
    while (gather.advance()) {
      const auto scores = entries.scores(inputs.k, inputs.q);
      const auto grad_weights = gather.dots(inputs.v, args.grad_out, inputs.value_dim);
      Pack<M, kGatherSize> weights{};
      Pack<M, kGatherSize> grads{};
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        if (gather.has(i)) {
          const int64_t query = gather.other(i);
          const int64_t place = 2 * query - gather.head();
          const M probability = std::exp(scores[i] - read<M>(args.normalizers, place)) *
                                read<M>(args.normalizers, place + inputs.heads);
          weights[i] = entries.kept(i, probability);
          grads[i] = probability * (entries.kept(i, grad_weights[i]) - read<M>(mean_grads, query));
          if (gather.leads_head()) {
            const int64_t element = gather.element(i, args.order);
            write<M>(grad_scores, element, grads[i]);
            if (args.grad_bias != nullptr) {
              write<T>(args.grad_bias, element, grads[i]);
            }
          }
        }
      }
      gather.accumulate(grad_k, grads, inputs.q, inputs.key_dim);
      gather.accumulate(grad_v, weights, args.grad_out, inputs.value_dim);
    }
    gather.store(args.grad_k, inputs.key_dim, grad_k, static_cast<M>(inputs.scale));
    gather.store(args.grad_v, inputs.value_dim, grad_v);
  }
};

/// Calls `body.operator()<T, pack>()`; `aligned` is about the operands other than the inputs.
template <typename Body>
void dispatch_inputs(const AttentionInputs& inputs, bool aligned, const Body& body) {
  dispatch_packs(inputs.dtype, aligned && are_aligned(inputs.q, inputs.k, inputs.v),
                 std::gcd(inputs.key_dim, inputs.value_dim), body);
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const AttentionArgs& args, CudaContext& context) {
  const AttentionInputs& inputs = args.inputs;
  const int64_t dim = std::max(inputs.key_dim, inputs.value_dim);
  cuda::dispatch_inputs(inputs, cuda::are_aligned(args.out), [&]<typename T, int pack>() {
    const auto layout = cuda::feature_layout(inputs.heads, dim, inputs.value_dim, pack);
    cuda::gather_rows<T, pack>(context, inputs.pattern, layout, cuda::Attention{args});
  });
}

template <>
void run_cuda(const AttentionBackwardArgs& args, CudaContext& context) {
  const AttentionInputs& inputs = args.inputs;
  const int64_t dim = std::max(inputs.key_dim, inputs.value_dim);
  const bool aligned = cuda::are_aligned(args.out, args.grad_out, args.grad_k, args.grad_v);
  cuda::dispatch_inputs(inputs, aligned, [&]<typename T, int pack>() {
    void* grad_scores = context.scratch<cuda::Math<T>>(inputs.pattern.nnz * inputs.heads);
    void* mean_grads = context.scratch<cuda::Math<T>>(inputs.pattern.flat_rows() * inputs.heads);
    cuda::gather_rows<T, pack>(context, inputs.pattern,
                               cuda::feature_layout(inputs.heads, dim, /*out_dim=*/0, pack),
                               cuda::MeanGradients{args, mean_grads});
    cuda::gather_rows<T, pack>(context, args.transposed,
                               cuda::feature_layout(inputs.heads, dim, dim, pack),
                               cuda::AttentionBackward{args, mean_grads, grad_scores});
    if (inputs.key_dim > 0) {
      run_cuda(args.second_pass(grad_scores), context);
    }
  });
}

}  // namespace sparseloom
