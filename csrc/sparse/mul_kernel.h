#pragma once

#include "csrc/core/kernel.h"

namespace sparseloom {

/// Which values share a factor: run `i` is the entries from `crow[i * rows_per_run]` up to the
/// next.
struct Runs {
  Indices crow;  // [count * rows_per_run + 1]
  int64_t count;
  int64_t rows_per_run;
  int64_t nnz;
  int64_t heads;

  /// Counted in elements of the `[nnz, heads]` values.
  SPARSELOOM_HOST_DEVICE int64_t start(int64_t run) const {
    return crow[run * rows_per_run] * heads;
  }
};

/// Multiplies each run by its factor. All dtypes; integers wrap around.
struct MulArgs {
  Runs runs;
  Dtype dtype;
  const void* values;   // [nnz, heads]
  const void* factors;  // [runs.count], in the math type
  void* out;            // [nnz, heads]
};

/// The gradient of the factors: `sum(grad_out * values)` over each run. Floating dtypes.
struct MulBackwardArgs {
  Runs runs;
  Dtype dtype;
  const void* values;    // [nnz, heads]
  const void* grad_out;  // [nnz, heads]
  void* grad_factors;    // [runs.count], in the math type
};

}  // namespace sparseloom
