#pragma once

#include <sparseloom/sparse/pattern_kernel.h>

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

/// The pass over rows. The gradients of `k` and `v` are then products of the transposed pattern
/// with `grad_scores` and `weights`.
struct AttentionBackwardArgs {
  AttentionInputs inputs;
  const void* out;
  const void* normalizers;
  const void* grad_out;  // like `out`
  void* grad_q;          // like `q`
  void* weights;         // [nnz, heads], w
  void* grad_scores;     // [nnz, heads]: p * (dL/dp - grad_out[i] . out[i]), the bias's gradient
};

}  // namespace sparseloom
