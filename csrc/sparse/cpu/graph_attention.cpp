// Each thread takes whole rows. Forward makes the scores of one block at a time for its softmax.
// Backward makes them again for their signs.
#include "csrc/sparse/cpu/column_sums.h"
#include "csrc/sparse/cpu/softmax.h"
#include "csrc/sparse/graph_attention_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// `count` neighbouring heads of an entry or a node. A vector has at least two lanes.
template <typename T, int count>
struct SomeHeads {
  using Values = Few<T, std::max(count, 2)>;
  static constexpr int kCount = count;

  C10_ALWAYS_INLINE static Values read(const T* first) {
    Values values{};
    std::memcpy(&values, first, count * sizeof(T));
    return values;
  }
  C10_ALWAYS_INLINE static void write(T* first, Values values) {
    std::memcpy(first, &values, count * sizeof(T));
  }
};

/// Calls `body(some, head)` for groups that cover the heads from `head` on.
template <typename T, int count = 4, typename Body>
C10_ALWAYS_INLINE void for_some_heads(int64_t heads, const Body& body, int64_t head = 0) {
  for (; head + count <= heads; head += count) {
    body(SomeHeads<T, count>(), head);
  }
  if constexpr (count > 1) {
    for_some_heads<T, count / 2>(heads, body, head);
  }
}

/// Calls `visit(place, column_place, score)` for some heads of each entry of a row, before the
/// bend. The places are in `[nnz, heads]` and `[batch * columns, heads]`.
template <typename T, int count, typename Visit>
C10_ALWAYS_INLINE void for_each_score(const GraphScores& scores, int64_t row,
                                      SomeHeads<T, count> some, int64_t head, const Visit& visit) {
  const auto& [pattern, heads, dtype, slope, u, v, bias] = scores;
  const int64_t base = pattern.column_base(row);
  const auto own = some.read(static_cast<const T*>(u) + row * heads + head);
  for (int64_t entry = pattern.crow[row], end = pattern.crow[row + 1]; entry < end; ++entry) {
    const int64_t place = entry * heads + head;
    const int64_t other = (base + pattern.col[entry]) * heads + head;
    const auto ends = own + some.read(static_cast<const T*>(v) + other);
    visit(place, other,
          bias == nullptr ? ends : ends + some.read(static_cast<const T*>(bias) + place));
  }
}

template <typename T>
C10_NOINLINE void score_block(const GraphScores scores, const Block block, T* out) {
  const T slope = scores.slope;
  for (int64_t row = block.first_row; row < block.last_row; ++row) {
    for_some_heads<T>(scores.heads, [&](auto some, int64_t head) {
      for_each_score(scores, row, some, head, [&](int64_t place, int64_t /*other*/, auto score) {
        some.write(out + (place - block.start), score > 0 ? score : score * slope);
      });
    });
  }
}

template <typename T>
C10_NOINLINE void differentiate_rows(const GraphAttentionBackwardArgs args, int64_t begin,
                                     int64_t end, T* grad_v) {
  const GraphScores& scores = args.scores;
  const int64_t heads = scores.heads;
  const T slope = scores.slope;
  const T* y = static_cast<const T*>(args.weights);
  const T* g = static_cast<const T*>(args.grad_weights);
  for (int64_t row = begin; row < end; ++row) {
    for_some_heads<T>(heads, [&]<typename Some>(Some some, int64_t head) {
      Few<double, std::max(Some::kCount, 2)> wide_dot{};
      for (int64_t place = scores.pattern.crow[row] * heads + head,
                   stop = scores.pattern.crow[row + 1] * heads;
           place < stop; place += heads) {
        prefetch_ahead(y + place);
        prefetch_ahead(g + place);
        wide_dot += __builtin_convertvector(some.read(y + place) * some.read(g + place),
                                            decltype(wide_dot));
      }
      const auto dot = __builtin_convertvector(wide_dot, typename Some::Values);
      typename Some::Values total{};
      for_each_score(scores, row, some, head, [&](int64_t place, int64_t other, auto score) {
        const auto of_bent = some.read(y + place) * (some.read(g + place) - dot);
        const auto grad = score > 0 ? of_bent : of_bent * slope;
        total += grad;
        some.write(grad_v + other, some.read(grad_v + other) + grad);
        if (args.grad_bias != nullptr) {
          some.write(static_cast<T*>(args.grad_bias) + place, grad);
        }
      });
      some.write(static_cast<T*>(args.grad_u) + row * heads + head, total);
    });
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const GraphAttentionArgs& args) {
  const struct {
    Indices crow;
    int64_t rows;
    int64_t heads;
  } layout{args.scores.pattern.crow, args.scores.pattern.flat_rows(), args.scores.heads};
  dispatch_math(args.scores.dtype, [&]<typename T>() {
    for_each_block<T>(layout, [&](const Block& block, auto& scores, auto& powers, auto& out) {
      T* x = scores.scratch(block);
      score_block(args.scores, block, x);
      out.write(block, static_cast<T*>(args.weights),
                [&](T* y) { softmax_block<T>(block, x, powers.scratch(block), y); });
    });
  });
}

template <>
void run_cpu<kIsa>(const GraphAttentionBackwardArgs& args) {
  dispatch_math(args.scores.dtype, [&]<typename T>() {
    sum_into_columns(
        args.scores.pattern, args.scores.heads, static_cast<T*>(args.grad_v),
        [&](int64_t begin, int64_t end, T* sums) { differentiate_rows(args, begin, end, sums); });
  });
}

}  // namespace sparseloom
