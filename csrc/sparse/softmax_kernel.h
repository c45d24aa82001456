#pragma once

#include "csrc/core/kernel.h"

namespace sparseloom {

/// Softmax or log-softmax over each row, for each head. Floating dtypes.
/// A row of only minus infinity gives zeros (minus infinity with `log`). NaN or plus infinity
/// makes all of its row and head NaN.
struct SoftmaxArgs {
  Indices crow;  // [rows + 1]
  int64_t rows;
  int64_t nnz;
  int64_t heads;
  Dtype dtype;
  bool log;
  const void* values;  // [nnz, heads]
  void* out;           // [nnz, heads]
};

/// `y * (g - rowsum(g * y))`, or with `log`, `g - exp(y) * rowsum(g)`. With `log`, a row whose `y`
/// is all minus infinity gets zeros.
struct SoftmaxBackwardArgs {
  Indices crow;  // [rows + 1]
  int64_t rows;
  int64_t nnz;
  int64_t heads;
  Dtype dtype;
  bool log;
  const void* out;       // [nnz, heads], y
  const void* grad_out;  // [nnz, heads], g
  void* grad_values;     // [nnz, heads]
};

}  // namespace sparseloom
