// Each thread takes whole rows in forward and whole columns in backward, chunk by chunk (gather.h).
// The softmax is online: a chunk that raises the row's maximum rescales what was summed before it.
#include <cmath>

#include "csrc/sparse/attention_kernel.h"
#include "csrc/sparse/cpu/exp.h"
#include "csrc/sparse/cpu/matmul.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Turns a chunk's dot products into scores. Lanes past its end get minus infinity.
template <typename T>
C10_ALWAYS_INLINE void finish_scores(const AttentionInputs& inputs, const Chunk& chunk,
                                     const Places& places, int64_t head, Math<T>* scores) {
  using M = Math<T>;
  const Vec<T> scale(M(inputs.scale));
  for (int64_t i = 0; i < chunk.count; i += kLanes<T>) {
    store(scores + i, Vec<T>::blendv(Vec<T>(kMinusInfinity<M>), load(scores + i) * scale,
                                     lanes_below<M>(chunk.count - i)));
  }
  if (inputs.bias != nullptr) {
    places.for_each(DenseRows<const T>(inputs.bias, inputs.heads, 1), head,
                    [=](int64_t i, T bias) { scores[i] += M(bias); });
  }
}

template <typename M>
C10_ALWAYS_INLINE void drop(const AttentionInputs& inputs, const Places& places, int64_t head,
                            M* per_entry) {
  if (inputs.keep != nullptr) {
    const M keep_scale(inputs.keep_scale);
    places.for_each(DenseRows<const bool>(inputs.keep, inputs.heads, 1), head,
                    [=](int64_t i, bool keep) {
                      per_entry[i] = std::array{M(0), per_entry[i] * keep_scale}[keep];
                    });
  }
}

/// One head's softmax over a row, and the weighted sum that it makes.
template <typename T>
class OnlineSoftmax {
  using M = Math<T>;

 public:
  explicit OnlineSoftmax(int64_t dim) : total_(dim) {}

  M* scores() { return scores_; }
  M* total() { return total_.data(); }

  /// Replaces `count` scores by their weights in `total`.
  void exponentiate(int64_t count) {
    raise_max(count);
    const Vec<T> shift(this->shift());
    Vec<T> sum = sum_;
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      const Vec<T> power = exp_lanes(load(scores_ + i) - shift);
      store(scores_ + i, power);
      sum += power;
    }
    sum_ = sum;
  }

  /// Writes the row's results, and starts the next.
  void finish(T* out, M& shift, M& factor) {
    const M sum = sum_lanes(std::exchange(sum_, Vec<T>(0)));
    shift = this->shift();
    factor = sum == 0 ? 0 : 1 / sum;
    flush(total_.data(), std::ssize(total_), factor, out);
    max_ = kMinusInfinity<M>;
  }

 private:
  M shift() const { return max_ == kMinusInfinity<M> ? 0 : max_; }

  void raise_max(int64_t count) {
    Vec<T> lanes(max_);
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      lanes = larger(lanes, load(scores_ + i));
    }
    const M raised = max_lanes(lanes);
    if (max_ != kMinusInfinity<M> && raised > max_) {
      const M decay = std::exp(max_ - raised);
      sum_ *= Vec<T>(decay);
      for (M& element : total_) {
        element *= decay;
      }
    }
    max_ = raised;
  }

  Vec<T> sum_{M(0)};
  M scores_[kChunkEntries] = {};
  M max_ = kMinusInfinity<M>;
  std::vector<M> total_;
};

template <typename T>
void attend(const AttentionArgs& args, HeadGroup group) {
  const AttentionInputs& inputs = args.inputs;
  const PatternView& pattern = inputs.pattern;
  const int64_t heads = inputs.heads;
  const DenseRows<const T> q(inputs.q, heads, inputs.key_dim);
  const Gathered<T> k({inputs.k, heads, inputs.key_dim}, pattern.flat_columns(), group);
  const Gathered<T> v({inputs.v, heads, inputs.value_dim}, pattern.flat_columns(), group);
  const DenseRows<T> out(args.out, heads, v.dim);

  const int64_t cost = k.width + v.width;
  parallel_for_rows(pattern.crow, pattern.flat_rows(), cost, [&](int64_t begin, int64_t end) {
    std::vector softmaxes(group.size(), OnlineSoftmax<T>(v.dim));
    // Each step is taken for all heads in turn, so that their long chains of operations overlap.
    const auto for_each_head = [&](const auto& step) __attribute__((always_inline)) {
      int64_t head = group.first;
      for (OnlineSoftmax<T>& softmax : softmaxes) {
        step(head++, softmax);
      }
    };
    for (int64_t row = begin; row < end; ++row) {
      q.prefetch_after(row, group);
      out.prefetch_after(row, group);
      for_each_chunk(pattern, row, [&](const Chunk& chunk) {
        const Places places(chunk, Indices{}, pattern.nnz);
        for_each_head([&](int64_t head, OnlineSoftmax<T>& softmax) {
          chunk.dots(k.head(head), q.at(row, head), softmax.scores());
        });
        for_each_head([&](int64_t head, OnlineSoftmax<T>& softmax) {
          finish_scores<T>(inputs, chunk, places, head, softmax.scores());
          softmax.exponentiate(chunk.count);
          drop(inputs, places, head, softmax.scores());
        });
        for_each_head([&](int64_t head, OnlineSoftmax<T>& softmax) {
          chunk.accumulate(v.head(head), softmax.scores(), softmax.total());
        });
      });
      auto* normalizers = static_cast<Math<T>*>(args.normalizers) + row * 2 * heads;
      for_each_head([&](int64_t head, OnlineSoftmax<T>& softmax) {
        softmax.finish(out.at(row, head), normalizers[head], normalizers[heads + head]);
      });
    }
  });
}

/// What the entries of one row and head share in backward.
template <typename M>
struct RowSummary {
  M shift;
  M factor;
  M mean_grad;  // of dL/dp over the row, weighted by p
  M padding;
};

/// A vector of each member, from as many summaries.
template <typename M>
C10_ALWAYS_INLINE std::array<Vec<M>, 3> load_summaries(const RowSummary<M>* summaries) {
  const auto* members = reinterpret_cast<const M*>(summaries);
  const auto part = [=](int index) { return load(members + index * kLanes<M>); };
  const auto [first_evens, first_odds] = at::vec::deinterleave2(part(0), part(1));
  const auto [last_evens, last_odds] = at::vec::deinterleave2(part(2), part(3));
  const auto [shifts, mean_grads] = at::vec::deinterleave2(first_evens, last_evens);
  return {shifts, at::vec::deinterleave2(first_odds, last_odds).first, mean_grads};
}

template <typename T>
void summarize_rows(const AttentionBackwardArgs& args, const DenseRows<const T>& grad_out,
                    const DenseRows<RowSummary<Math<T>>>& summaries) {
  const int64_t heads = args.inputs.heads;
  const HeadGroup group = summaries.heads;
  const DenseRows<const T> out(args.out, heads, grad_out.dim);
  parallel_for(args.inputs.pattern.flat_rows(), grad_out.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      out.prefetch_after(row + kRowsAhead, group);
      const auto* normalizers = static_cast<const Math<T>*>(args.normalizers) + row * 2 * heads;
      for (int64_t head = group.first; head < group.end; ++head) {
        *summaries.at(row, head) = {normalizers[head], normalizers[heads + head],
                                    dot(out.at(row, head), grad_out.at(row, head), out.dim)};
      }
    }
  });
}

template <typename T>
void pass_over_columns(const AttentionBackwardArgs& args, HeadGroup group,
                       const DenseRows<Math<T>>& grad_scores) {
  using M = Math<T>;
  const AttentionInputs& inputs = args.inputs;
  const PatternView& columns = args.transposed;
  const int64_t heads = inputs.heads;
  const int64_t rows = inputs.pattern.flat_rows();
  const DenseRows<const T> k(inputs.k, heads, inputs.key_dim);
  const DenseRows<const T> v(inputs.v, heads, inputs.value_dim);
  const DenseRows<T> grad_k(args.grad_k, heads, k.dim);
  const DenseRows<T> grad_v(args.grad_v, heads, v.dim);
  const Gathered<T> q({inputs.q, heads, k.dim}, rows, group);
  const Gathered<T> grad_out({args.grad_out, heads, v.dim}, rows, group);
  const auto summary_memory = make_scratch<RowSummary<M>>(rows * group.size());
  const DenseRows<RowSummary<M>> summaries(summary_memory.get(), group, 1);
  summarize_rows<T>(args, grad_out, summaries);

  const int64_t cost = q.width + grad_out.width;
  parallel_for_rows(columns.crow, columns.flat_rows(), cost, [&](int64_t begin, int64_t end) {
    std::vector<M> k_total(q.width);
    std::vector<M> v_total(grad_out.width);
    alignas(kCacheLine) M weights[kChunkEntries] = {};
    alignas(kCacheLine) M grads[kChunkEntries] = {};
    alignas(kCacheLine) RowSummary<M> of_entries[kChunkEntries] = {};
    for (int64_t column = begin; column < end; ++column) {
      k.prefetch_after(column, group);
      v.prefetch_after(column, group);
      grad_k.prefetch_after(column, group);
      grad_v.prefetch_after(column, group);
      for_each_chunk(columns, column, [&](const Chunk& chunk) {
        const Places places(chunk, args.order, columns.nnz);
        for (int64_t head = group.first; head < group.end; ++head) {
          chunk.copy(summaries.head(head), of_entries);
          chunk.dots(q.head(head), k.at(column, head), weights);
          chunk.dots(grad_out.head(head), v.at(column, head), grads);
          finish_scores<T>(inputs, chunk, places, head, weights);
          drop(inputs, places, head, grads);
          for (int64_t i = 0; i < chunk.count; i += kLanes<T>) {
            const auto [shift, factor, mean_grad] = load_summaries(of_entries + i);
            const Vec<T> p = exp_lanes(load(weights + i) - shift) * factor;
            store(weights + i, p);
            store(grads + i, p * (load(grads + i) - mean_grad));
          }
          drop(inputs, places, head, weights);
          const int64_t index = head - group.first;
          chunk.accumulate<Pass::Again>(grad_out.head(head), weights,
                                        v_total.data() + index * v.dim);
          chunk.accumulate<Pass::Again>(q.head(head), grads, k_total.data() + index * k.dim);
          places.for_each(grad_scores, head, [&](int64_t i, M& grad) { grad = grads[i]; });
        }
      });
      flush(k_total.data(), q.width, M(inputs.scale), grad_k.at(column, group.first));
      flush(v_total.data(), grad_out.width, 1, grad_v.at(column, group.first));
    }
  });
}

template <typename T>
void attend_backward(const AttentionBackwardArgs& args, HeadGroup group) {
  const int64_t nnz = args.transposed.nnz;
  const auto memory = make_scratch<Math<T>>(nnz * group.size());
  const DenseRows<Math<T>> grad_scores(memory.get(), group, 1);
  pass_over_columns<T>(args, group, grad_scores);
  multiply<T, Math<T>>(args.second_pass(memory.get()), group, {memory.get(), group, 1});
  if (args.grad_bias != nullptr) {
    const DenseRows<T> grad_bias(args.grad_bias, args.inputs.heads, 1);
    parallel_for(nnz, group.size(), [&](int64_t begin, int64_t end) {
      for (int64_t entry = begin; entry < end; ++entry) {
        for (int64_t head = group.first; head < group.end; ++head) {
          *grad_bias.at(entry, head) = static_cast<T>(*grad_scores.at(entry, head));
        }
      }
    });
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const AttentionArgs& args) {
  const AttentionInputs& inputs = args.inputs;
  dispatch_floating(inputs.dtype, [&]<typename T>() {
    for_each_head_group<T>(inputs.pattern, inputs.heads, std::max(inputs.key_dim, inputs.value_dim),
                           [&](HeadGroup group) { attend<T>(args, group); });
  });
}

template <>
void run_cpu<kIsa>(const AttentionBackwardArgs& args) {
  const AttentionInputs& inputs = args.inputs;
  dispatch_floating(inputs.dtype, [&]<typename T>() {
    for_each_head_group<T>(args.transposed, inputs.heads,
                           std::max(inputs.key_dim, inputs.value_dim),
                           [&](HeadGroup group) { attend_backward<T>(args, group); });
  });
}

}  // namespace sparseloom
