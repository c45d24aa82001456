// Replays a union's plan on values.
#pragma once

#include "csrc/sparse/union_kernel.h"

namespace sparseloom {

enum class MergeOp : int64_t { Add, Maximum, Minimum };

/// The larger or smaller value, or NaN if either is NaN. A missing entry is passed as 0.
template <MergeOp op, typename T>
SPARSELOOM_HOST_DEVICE T extremum(T a, T b) {
  // NOLINTNEXTLINE(misc-redundant-expression): the test for NaN that also suits integers
  return ((op == MergeOp::Maximum ? a > b : a < b) | (a != a)) ? a : b;
}

/// The part of the extremum's gradient that goes to `own`, as in torch.maximum: half on a tie.
template <typename T>
SPARSELOOM_HOST_DEVICE T extremum_gradient(MergeOp op, T own, T other, T grad) {
  const bool loses = op == MergeOp::Maximum ? own < other : own > other;
  return loses ? T(0) : own == other ? grad / 2 : grad;
}

/// The inputs of a replay. A plan that points outside `a` or `b` gives some result, in bounds.
struct MergeInputs {
  MergeOp op;
  const PlanBlock* plan;  // [ceil_div(nnz, 64)]
  int64_t nnz;
  int64_t a_nnz;
  int64_t b_nnz;
  int64_t heads;
  Dtype dtype;
  const void* a;      // [a_nnz, heads]
  const void* b;      // [b_nnz, heads]
  const void* alpha;  // one number of the math type; for Add only
  const void* beta;
};

/// All dtypes; integers wrap around. Add leaves out a missing side, even with an infinite factor.
struct MergeArgs {
  MergeInputs inputs;
  void* out;  // [nnz, heads]
};

/// Floating dtypes.
struct MergeBackwardArgs {
  MergeInputs inputs;    // For Add, `a` and `b` are read only for `grad_factors`, and else null.
  const void* grad_out;  // [nnz, heads]
  void* grad_a;          // [a_nnz, heads]
  void* grad_b;          // [b_nnz, heads]
  void* grad_factors;    // [2] of the math type, for alpha and beta; or null
};

}  // namespace sparseloom
