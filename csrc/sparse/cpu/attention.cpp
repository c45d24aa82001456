// Each thread takes whole rows, chunk by chunk (gather.h). The softmax is online: a chunk that
// raises the row's maximum rescales what was summed before it.
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/attention_kernel.h>
#include <sparseloom/sparse/cpu/exp.h>
#include <sparseloom/sparse/cpu/gather.h>

#include <cmath>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// One thread's view of the inputs, and its scores for the current chunk.
template <typename T>
class RowAttention {
  using M = Math<T>;

 public:
  explicit RowAttention(const AttentionInputs& inputs)
      : inputs_(inputs),
        heads_(inputs.heads),
        q_(inputs.q, heads_, inputs.key_dim),
        k_(inputs.k, heads_, inputs.key_dim),
        v_(inputs.v, heads_, inputs.value_dim),
        scores_(heads_ * kChunkEntries),
        per_head_(2 * heads_),
        total_(std::max(q_.width, v_.width)) {}

  void forward(const AttentionArgs& args, int64_t row) {
    M* max = per_head_.data();
    M* sum = max + heads_;
    std::fill_n(max, heads_, kMinusInfinity<M>);
    std::fill_n(sum, heads_, 0);
    for_each_chunk(inputs_.pattern, row, [&](const Chunk& chunk) {
      compute_scores(chunk, row);
      for (int64_t head = 0; head < heads_; ++head) {
        raise_max(chunk, head, max[head], sum[head]);
        sum[head] += exponentiate(chunk, head, shift_for(max[head]), 1);
      }
      for (int64_t head = 0; head < heads_; ++head) {
        drop(chunk, head, scores(head));
        chunk.accumulate(v_.head(head), scores(head), total_.data() + head * v_.dim);
      }
    });
    M* normalizers = static_cast<M*>(args.normalizers) + row * 2 * heads_;
    for (int64_t head = 0; head < heads_; ++head) {
      const M factor = sum[head] == 0 ? 0 : 1 / sum[head];
      normalizers[head] = shift_for(max[head]);
      normalizers[heads_ + head] = factor;
      flush(total_.data() + head * v_.dim, v_.dim, factor,
            static_cast<T*>(args.out) + row * v_.width + head * v_.dim);
    }
  }

  void backward(const AttentionBackwardArgs& args, int64_t row) {
    const DenseRows<T> out(args.out, heads_, v_.dim);
    const DenseRows<T> grad_out(args.grad_out, heads_, v_.dim);
    const M* normalizers = static_cast<const M*>(args.normalizers) + row * 2 * heads_;
    M* mean_grad = per_head_.data();  // of dL/dp over the row, weighted by p
    for (int64_t head = 0; head < heads_; ++head) {
      mean_grad[head] = dot(out.at(row, head), grad_out.at(row, head), v_.dim);
    }
    for_each_chunk(inputs_.pattern, row, [&](const Chunk& chunk) {
      compute_scores(chunk, row);
      for (int64_t head = 0; head < heads_; ++head) {
        exponentiate(chunk, head, normalizers[head], normalizers[heads_ + head]);
        M* p = scores(head);
        M grads[kChunkEntries];
        chunk.dots(v_.head(head), grad_out.at(row, head), grads);
        drop(chunk, head, grads);
        T* grad_scores = static_cast<T*>(args.grad_scores) + chunk.begin * heads_ + head;
        for (int64_t i = 0; i < chunk.count; ++i) {
          grads[i] = p[i] * (grads[i] - mean_grad[head]);
          grad_scores[i * heads_] = static_cast<T>(grads[i]);
        }
        chunk.accumulate(k_.head(head), grads, total_.data() + head * k_.dim);
        drop(chunk, head, p);
        T* weights = static_cast<T*>(args.weights) + chunk.begin * heads_ + head;
        for (int64_t i = 0; i < chunk.count; ++i) {
          weights[i * heads_] = static_cast<T>(p[i]);
        }
      }
    });
    flush(total_.data(), q_.width, M(inputs_.scale), static_cast<T*>(args.grad_q) + row * q_.width);
  }

 private:
  static M shift_for(M max) { return max == kMinusInfinity<M> ? 0 : max; }

  M* scores(int64_t head) { return &scores_[head * kChunkEntries]; }

  /// Lanes past the chunk's end hold minus infinity, and so weigh nothing.
  void compute_scores(const Chunk& chunk, int64_t row) {
    for (int64_t head = 0; head < heads_; ++head) {
      chunk.dots(k_.head(head), q_.at(row, head), scores(head));
    }
    const Vec<T> scale(M(inputs_.scale));
    for (int64_t head = 0; head < heads_; ++head) {
      M* x = scores(head);
      for (int64_t i = 0; i < chunk.count; i += kLanes<T>) {
        store(x + i, Vec<T>::blendv(Vec<T>(kMinusInfinity<M>), load(x + i) * scale,
                                    lanes_below<M>(chunk.count - i)));
      }
      if (inputs_.bias != nullptr) {
        const T* bias = static_cast<const T*>(inputs_.bias) + chunk.begin * heads_ + head;
        for (int64_t i = 0; i < chunk.count; ++i) {
          x[i] += M(bias[i * heads_]);
        }
      }
    }
  }

  void raise_max(const Chunk& chunk, int64_t head, M& max, M& sum) {
    Vec<T> lanes(max);
    for (int64_t i = 0; i < chunk.count; i += kLanes<T>) {
      lanes = larger(lanes, load(scores(head) + i));
    }
    const M raised = max_lanes(lanes);
    if (max != kMinusInfinity<M> && raised > max) {
      const M factor = std::exp(max - raised);
      sum *= factor;
      for (int64_t i = head * v_.dim; i < (head + 1) * v_.dim; ++i) {
        total_[i] *= factor;
      }
    }
    max = raised;
  }

  /// Replaces the scores by `exp(score - shift) * factor`, and returns their sum.
  M exponentiate(const Chunk& chunk, int64_t head, M shift, M factor) {
    M* x = scores(head);
    Vec<T> sum(0);
    for (int64_t i = 0; i < chunk.count; i += kLanes<T>) {
      const Vec<T> power = exp_lanes(load(x + i) - Vec<T>(shift)) * Vec<T>(factor);
      store(x + i, power);
      sum += power;
    }
    return sum_lanes(sum);
  }

  void drop(const Chunk& chunk, int64_t head, M* per_entry) const {
    if (inputs_.keep != nullptr) {
      const bool* keep = inputs_.keep + chunk.begin * heads_ + head;
      for (int64_t i = 0; i < chunk.count; ++i) {
        per_entry[i] = std::array{M(0), per_entry[i] * M(inputs_.keep_scale)}[keep[i * heads_]];
      }
    }
  }

  const AttentionInputs inputs_;
  const int64_t heads_;
  const DenseRows<T> q_;
  const DenseRows<T> k_;
  const DenseRows<T> v_;
  std::vector<M> scores_;  // [heads, kChunkEntries]
  std::vector<M> per_head_;
  std::vector<M> total_;
};

template <typename Body>
void for_each_row(const AttentionInputs& inputs, const Body& body) {
  const int64_t cost = inputs.heads * (inputs.key_dim + inputs.value_dim);
  dispatch_floating(inputs.dtype, [&]<typename T>() {
    parallel_for_rows(inputs.pattern.crow, inputs.pattern.flat_rows(), cost,
                      [&](int64_t begin, int64_t end) {
                        RowAttention<T> attention(inputs);
                        for (int64_t row = begin; row < end; ++row) {
                          body(attention, row);
                        }
                      });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const AttentionArgs& args) {
  for_each_row(args.inputs, [&](auto& attention, int64_t row) { attention.forward(args, row); });
}

template <>
void run_cpu<kIsa>(const AttentionBackwardArgs& args) {
  for_each_row(args.inputs, [&](auto& attention, int64_t row) { attention.backward(args, row); });
}

}  // namespace sparseloom
