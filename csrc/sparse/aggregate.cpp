// The public forms of message passing: they broadcast and widen operands for messages.cpp.
#include "csrc/sparse/matmul.h"
#include "csrc/sparse/messages.h"
#include "csrc/sparse/operands.h"

namespace sparseloom {
namespace {

/// Turns an op's operands into the math type. Under autocast, their dtypes may differ.
class Widener {
 public:
  Widener(std::string_view op, const Pattern& pattern, const at::Tensor& x) : op_(op) {
    check_dense({op, "X"}, x, pattern, Axis::Columns, /*trailing=*/1);
    check_floating({op, "X"}, x);
    like_ = autocast_product(x.new_empty(0));
  }

  at::Tensor operator()(std::string_view argument, const at::Tensor& operand) const {
    if (!operand.defined()) {
      return operand;
    }
    check_like({op_, argument}, autocast_product(operand.new_empty(0)), "X", like_);
    return to_math(operand);
  }

  Messages operator()(const Messages& given) const {
    return {(*this)("X", given.sources),   (*this)("targets", given.targets),
            (*this)("edges", given.edges), (*this)("projection", given.projection),
            given.negative_slope,          given.are_edges_sorted};
  }

  at::Tensor narrowed(const at::Tensor& result) const { return result.to(like_.scalar_type()); }

 private:
  std::string_view op_;
  at::Tensor like_;
};

at::Tensor sum_of_sources(const Pattern& pattern, const at::Tensor& weights, const at::Tensor& x) {
  if (weights.dim() > 1) {
    return matmul(pattern, weights, x, /*transpose=*/false);
  }
  // Heads that share their weights are just more columns.
  const int64_t first_head = std::ssize(pattern.sym_shape()) - 1;
  return matmul(pattern, weights, x.flatten(first_head), /*transpose=*/false)
      .unflatten_symint(first_head, x.sym_sizes().slice(first_head));
}

at::Tensor divided_by_row_lengths(const Pattern& pattern, const at::Tensor& weights) {
  const at::Tensor lengths = pattern.stored_crow().diff().clamp_min(1).to(weights.dtype());
  const Shape column = concat(dense_rows(pattern, Axis::Rows), {1});
  return mul(CSR(pattern, weights), lengths.reciprocal().view_symint(column)).values();
}

at::Tensor aggregate_weighted(std::string_view op, const Pattern& pattern, const at::Tensor& values,
                              const Messages& given, Reduce reduce) {
  const Widener widened(op, pattern, given.sources);
  const Messages messages = widened(given);
  const bool is_sum = reduce == Reduce::Sum || reduce == Reduce::Mean;
  const bool is_product = is_sum && messages.negative_slope == 1 && !messages.targets.defined() &&
                          !messages.edges.defined() && !messages.projection.defined();
  at::Tensor weights = widened("A", values);
  if (!weights.defined() && (is_product || reduce == Reduce::Mean)) {
    weights = at::ones_symint({pattern.sym_nnz()}, messages.sources.options());
  }
  if (reduce == Reduce::Mean) {
    weights = divided_by_row_lengths(pattern, weights);
  }
  if (is_product) {
    return widened.narrowed(sum_of_sources(pattern, weights, messages.sources));
  }
  if (weights.defined() && weights.dim() == 1) {
    weights = with_heads(weights, 1, heads_of(messages.sources, pattern));
  }
  return widened.narrowed(
      pass_messages(pattern, weights, {}, messages, is_sum ? Reduce::Sum : reduce));
}

}  // namespace

at::Tensor aggregate(const Pattern& pattern, const Messages& messages, Reduce reduce) {
  return aggregate_weighted("aggregate", pattern, {}, messages, reduce);
}

at::Tensor aggregate(const CSR& a, const Messages& messages, Reduce reduce) {
  return aggregate_weighted("aggregate", a.pattern(), a.values(), messages, reduce);
}

at::Tensor matmul(const CSR& a, const at::Tensor& x, Reduce reduce) {
  const int64_t first_head = std::ssize(a.pattern().sym_shape()) - 1;
  if (reduce == Reduce::Sum) {
    return matmul(a, x);
  }
  if (x.dim() == first_head) {
    return matmul(a, x.unsqueeze(-1), reduce).squeeze(-1);
  }
  const at::Tensor sources =
      x.dim() == first_head + 1 ? with_heads(x, first_head, heads_of(a.values())) : x;
  return aggregate_weighted("matmul", a.pattern(), a.values(), {sources}, reduce);
}

CSR message_scores(const Pattern& pattern, const at::Tensor& y, const Messages& messages) {
  const Widener widened("message_scores", pattern, messages.sources);
  at::Tensor factors = widened("Y", y);
  const Shape rows = dense_rows(pattern, Axis::Rows);
  if (y.dim() + std::ssize(rows) == messages.sources.dim()) {
    factors = factors.expand_symint(concat(rows, y.sym_sizes()));
  }
  return {pattern,
          widened.narrowed(pass_messages(pattern, {}, factors, widened(messages), Reduce::Sum))};
}

}  // namespace sparseloom
