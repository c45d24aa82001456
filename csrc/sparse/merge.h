#pragma once

#include <sparseloom/csr.h>

#include "csrc/sparse/merge_kernel.h"

namespace sparseloom {

constexpr int64_t kPlanBlockWords = sizeof(PlanBlock) / sizeof(int64_t);

/// An element-wise op on the union of two patterns. Errors carry its `name`.
struct Merge {
  std::string_view name;
  MergeOp op;
  std::optional<at::Tensor> alpha;  // for Add only
  std::optional<at::Tensor> beta;

  CSR operator()(const CSR& first, const CSR& second) const;

  /// Replays `plan` to give the union's `nnz` values.
  at::Tensor replay(const at::Tensor& plan, const c10::SymInt& nnz, at::Tensor a_values,
                    at::Tensor b_values) const;
};

/// The indices of a union's entries, from those of its two sides.
at::Tensor merge_indices(const at::Tensor& plan, const c10::SymInt& nnz, const at::Tensor& a,
                         const at::Tensor& b);

}  // namespace sparseloom
