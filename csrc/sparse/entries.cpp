#include "csrc/sparse/entries.h"

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/pattern_cache.h"

namespace sparseloom {
namespace {

at::Tensor entry_rows_kernel(const at::Tensor& crow, c10::SymInt nnz, std::string_view op,
                             std::string_view argument) {
  check_index_vector({op, argument}, crow);
  at::Tensor rows = empty_result({std::move(nnz)}, crow.options().dtype(at::kLong));
  if (!rows.is_meta()) {
    const at::Tensor offsets = checked_crow({op, argument}, crow, rows.numel());
    launch(rows.device(), EntryRowsArgs{indices_of(offsets), offsets.numel() - 1, rows.numel(),
                                        rows.mutable_data_ptr<int64_t>()});
  }
  return rows;
}

const Op<decltype(entry_rows_kernel)> entry_rows_op("sparseloom::_entry_rows");

}  // namespace

at::Tensor dense_index(const Pattern& pattern, Axis axis) {
  if (axis == Axis::Columns && !pattern.is_batched()) {
    return pattern.stored_col().to(at::kLong);
  }
  if (axis == Axis::Rows) {
    return entry_rows({"Pattern", "crow"}, pattern.stored_crow(), pattern.sym_nnz());
  }
  const at::Tensor indices = pattern.indices();
  return indices[0] * pattern.sym_columns() + indices[2];
}

at::Tensor entry_rows(const Subject& subject, const at::Tensor& crow, const c10::SymInt& nnz) {
  return entry_rows_op(crow, nnz, subject.op, subject.argument);
}

at::Tensor sum_by(const at::Tensor& values, const at::Tensor& index, const c10::SymInt& count) {
  return values.new_zeros_symint(concat(count, heads_of(values))).index_add(0, index, values);
}

at::Tensor gather_entries(const Pattern& pattern, const at::Tensor& dense, Axis axis) {
  return dense.flatten(0, pattern.is_batched() ? 1 : 0).index_select(0, dense_index(pattern, axis));
}

at::Tensor scatter_entries(const Pattern& pattern, const at::Tensor& values, Axis axis) {
  const Shape rows = dense_rows(pattern, axis);
  return sum_by(values, dense_index(pattern, axis), pattern.sym_batch() * rows.back())
      .reshape_symint(concat(rows, heads_of(values)));
}

at::Tensor extremes_of_rows(const Pattern& pattern, const at::Tensor& values, bool is_minimum) {
  const Shape rows = dense_rows(pattern, Axis::Rows);
  const at::Tensor index = dense_index(pattern, Axis::Rows);
  const c10::SymInt count = pattern.sym_batch() * rows.back();
  // Torch would count a start that equals the extreme among the ties.
  const at::Tensor extremes =
      values.new_full_symint(concat(count, heads_of(values)), is_minimum ? INFINITY : -INFINITY)
          .scatter_reduce(0, over_heads(index, values.dim()).expand_symint(values.sym_sizes()),
                          values, is_minimum ? "amin" : "amax");
  return extremes.masked_fill(over_heads(pattern.stored_crow().diff() == 0, values.dim()), 0)
      .reshape_symint(concat(rows, heads_of(values)));
}

at::Tensor offsets_of(const at::Tensor& lengths) {
  return at::constant_pad_nd(lengths.cumsum(0), {1, 0});
}

c10::List<std::optional<at::Tensor>> as_index_list(const at::Tensor& indices) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& coordinate : indices.unbind()) {
    list.push_back(coordinate);
  }
  return list;
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<entry_rows_op, entry_rows_kernel>(
      library, "(Tensor crow, SymInt nnz, str op, str argument) -> Tensor");
}

}  // namespace sparseloom
