// Moves data between entries and rows in plain torch ops. Composed twins are built from these.
#pragma once

#include "csrc/sparse/operands.h"

namespace sparseloom {

/// The flat row of each entry, as int64. Checks `crow`.
at::Tensor entry_rows(const Subject& subject, const at::Tensor& crow, const c10::SymInt& nnz);

/// Each entry's row in a dense operand whose batch and row dimensions are merged.
at::Tensor dense_index(const Pattern& pattern, Axis axis);

/// `[count, ...]`: the sum of the `values` with each `index`.
at::Tensor sum_by(const at::Tensor& values, const at::Tensor& index, const c10::SymInt& count);

/// For each entry, the row of `dense` that its own row or column names.
at::Tensor gather_entries(const Pattern& pattern, const at::Tensor& dense, Axis axis);

/// The adjoint of `gather_entries`.
at::Tensor scatter_entries(const Pattern& pattern, const at::Tensor& values, Axis axis);

/// The largest or smallest of each row's values, or 0 for an empty row.
at::Tensor extremes_of_rows(const Pattern& pattern, const at::Tensor& values, bool is_minimum);

/// The `crow` of rows with these lengths, as int64.
at::Tensor offsets_of(const at::Tensor& lengths);

/// `[rank, nnz]` coordinates as the argument of `index` and `index_put`.
c10::List<std::optional<at::Tensor>> as_index_list(const at::Tensor& indices);

}  // namespace sparseloom
