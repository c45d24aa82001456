#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// `out[i] = scale * sum over the entries e = (i, j) of values[e] * x[j]`, for each head. Floating
/// dtypes.
///
/// With `y`, the same pass also gives `dots[e] = y[i] . x[j]`. On a transposed pattern that is both
/// gradients of a product for one gather of the upstream gradient.
struct MatmulArgs {
  PatternView pattern;
  Indices order;  // [nnz], where each entry is in `values` and `dots`; null for in place
  int64_t heads;
  int64_t dim;
  Dtype dtype;
  const void* values;  // [nnz, heads]
  const void* x;       // [batch * columns, heads, dim]
  void* out;           // [batch * rows, heads, dim]
  const void* y;       // [batch * rows, heads, dim], or null
  void* dots;          // [nnz, heads], or null
  double scale = 1;
  /// Whether `values` are in the math type. Not for `run_cpu`; see `multiply` in cpu/matmul.h.
  bool has_math_values = false;
};

}  // namespace sparseloom
