#pragma once

#include "csrc/sparse/matmul_kernel.h"

namespace sparseloom {

/// For each head and entry e = (i, j), with the softmax's rules for infinities and NaN:
///   p = softmax over the row of (scale * q[i] . k[j] + bias[e])
///   w = keep[e] ? p * keep_scale : 0
///   out[i] = sum over the row of w * v[j]
struct AttentionInputs {
  PatternView pattern;
  int64_t heads;
  int64_t key_dim;
  int64_t value_dim;
  Dtype dtype;  // floating
  double scale;
  double keep_scale;  // 1 without `keep`
  const void* q;      // [batch * rows, heads, key_dim]
  const void* k;      // [batch * columns, heads, key_dim]
  const void* v;      // [batch * columns, heads, value_dim]
  const void* bias;   // [nnz, heads], or null
  const bool* keep;   // [nnz, heads], or null
};

struct AttentionArgs {
  AttentionInputs inputs;
  void* out;  // [batch * rows, heads, value_dim]
  /// [batch * rows, 2, heads] of the math type: a shift and a factor with which
  /// `p = exp(score - shift) * factor`. Both are 0 for a row with no finite score.
  void* normalizers;
};

/// Two passes. The first is over columns, where one gather of `q` and `grad_out` gives the
/// gradients of `k`, `v` and the scores: `p * (dL/dp - grad_out[i] . out[i])`. The second is a
/// product of the scores' gradients with `k`.
struct AttentionBackwardArgs {
  AttentionInputs inputs;
  PatternView transposed;
  Indices order;  // [nnz], where each entry of `transposed` is in the pattern
  const void* out;
  const void* normalizers;
  const void* grad_out;  // like `out`
  void* grad_q;          // like `q`
  void* grad_k;          // like `k`
  void* grad_v;          // like `v`
  void* grad_bias;       // like `bias`, or null

  MatmulArgs second_pass(const void* grad_scores) const {
    return {.pattern = inputs.pattern,
            .heads = inputs.heads,
            .dim = inputs.key_dim,
            .dtype = inputs.dtype,
            .values = grad_scores,
            .x = inputs.k,
            .out = grad_q,
            .scale = inputs.scale,
            .has_math_values = true};
  }
};

}  // namespace sparseloom
