#include <sparseloom/ops.h>

#include "csrc/core/op.h"
#include "csrc/sparse/coalesce.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/transpose.h"

namespace sparseloom {
namespace {

const at::Tensor& checked_edge_order(std::string_view op, const Pattern& pattern) {
  const at::Tensor& order = pattern.edge_order();
  TORCH_CHECK(order.defined(), op, ": this matrix has no order of edges. Only from_edge_index ",
              "gives one, if it keeps duplicates, and an op that changes the pattern loses it. ",
              "values and with_values are in the order of indices()");
  check_values({op, "the order of edges"}, order, pattern);
  if (is_readable(order) && order.is_cpu()) {
    check_indices({op, "the order of edges"}, order.contiguous(), pattern.nnz());
  }
  return order;
}

Pattern in_edge_order(const Pattern& pattern, at::Tensor order) {
  return Pattern::from_stored(pattern.stored_crow(), pattern.stored_col(), pattern.sym_shape(),
                              std::move(order));
}

}  // namespace

CSR::CSR(Pattern pattern, at::Tensor values)
    : pattern_(std::move(pattern)), values_(std::move(values)) {
  check_values({"CSR", "values"}, values_, pattern_);
}

CSR::CSR(const at::Tensor& crow, const at::Tensor& col, at::Tensor values, at::IntArrayRef shape)
    : CSR(Pattern(crow, col, shape), std::move(values)) {}

CSR CSR::from_coo(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef shape) {
  return from_coo_symint(indices, values, c10::fromIntArrayRefSlow(shape));
}

CSR CSR::from_coo_symint(const at::Tensor& indices, const at::Tensor& values,
                         c10::SymIntArrayRef shape) {
  return sparseloom::coalesce({"from_coo", "indices"}, indices, {"from_coo", "values"}, values,
                              shape);
}

CSR CSR::from_edge_index(const at::Tensor& edge_index, const c10::SymInt& num_nodes,
                         const std::optional<at::Tensor>& weights, Duplicates duplicates) {
  return from_edge_index(edge_index, std::pair(num_nodes, num_nodes), weights, duplicates);
}

CSR CSR::from_edge_index(const at::Tensor& edge_index,
                         const std::pair<c10::SymInt, c10::SymInt>& sources_and_targets,
                         const std::optional<at::Tensor>& weights, Duplicates duplicates) {
  const Subject subject{"from_edge_index", "edge_index"};
  check_coordinates(subject, edge_index, 2);
  const Shape shape{sources_and_targets.second, sources_and_targets.first};
  const at::Tensor values =
      weights ? *weights : at::ones_symint({edge_index.sym_size(1)}, edge_index.device());
  if (duplicates == Duplicates::Sum) {
    return sparseloom::coalesce(subject, edge_index.flip(0), {subject.op, "weights"}, values,
                                shape);
  }
  const auto [pattern, order] = sort_entries(subject, edge_index.flip(0), shape);
  check_values({subject.op, "weights"}, values, pattern);
  return {in_edge_order(pattern, order), weights ? permute(values, order) : values};
}

CSR CSR::from_dense(const at::Tensor& dense) {
  TORCH_CHECK(dense.layout() == at::kStrided && (dense.dim() == 2 || dense.dim() == 3),
              "from_dense: the tensor must be dense, of shape (M, N) or (B, M, N), but is ",
              dense.layout(), " of shape ", dense.sym_sizes());
  const at::Tensor indices = dense.detach().nonzero().t();
  const at::Tensor values = dense.index(as_index_list(indices));
  // The coordinates come sorted and distinct.
  const bool is_batched = dense.dim() == 3;
  const at::Tensor rows = is_batched ? indices[0] * dense.sym_size(1) + indices[1] : indices[0];
  const c10::SymInt row_count = dense.sym_size(-2) * (is_batched ? dense.sym_size(0) : 1);
  const at::Tensor crow =
      at::searchsorted(rows.contiguous(), at::arange(row_count + 1, rows.options()));
  return {Pattern::from_symint(crow, indices[-1], dense.sym_sizes()),
          values.scalar_type() == at::kBool ? values.to(c10::get_default_dtype()) : values};
}

CSR CSR::eye(int64_t n, const at::TensorOptions& options) {
  TORCH_CHECK(n >= 0, "eye: n must not be negative, but is ", n);
  const at::Tensor crow = at::arange(n + 1, options.dtype(at::kLong).requires_grad(false));
  return {crow, crow.slice(0, 0, n), at::ones(n, options), {n, n}};
}

CSR CSR::transpose() const {
  const auto [pattern, order] = transposed(pattern_);
  const at::Tensor& edges = pattern_.edge_order();
  return {edges.defined() ? in_edge_order(pattern, permute(edges, order)) : pattern,
          permute(values_, order)};
}

at::Tensor CSR::edge_values() const {
  return unpermute(values_, checked_edge_order("edge_values", pattern_));
}

CSR CSR::with_edge_values(const at::Tensor& values) const {
  const at::Tensor& order = checked_edge_order("with_edge_values", pattern_);
  check_values({"with_edge_values", "values"}, values, pattern_);
  return with_values(permute(values, order));
}

CSR CSR::coalesce() const { return pattern_.has_repeats() ? sum_repeats(*this) : *this; }

CSR prune(const CSR& a) {
  const at::Tensor is_kept = (a.values() != 0).unsqueeze(-1).flatten(1).any(1);
  const at::Tensor positions = is_kept.nonzero().squeeze(1);
  return {some_entries(a.pattern(), positions), a.values().index_select(0, positions)};
}

at::Tensor CSR::to_dense() const {
  if (pattern_.has_repeats()) {
    return coalesce().to_dense();
  }
  return values_.new_zeros_symint(concat(pattern_.sym_shape(), heads_of(values_)))
      .index_put(as_index_list(indices()), values_);
}

}  // namespace sparseloom
