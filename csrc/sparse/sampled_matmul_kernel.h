#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// `q[i] . k[j]` at each entry (i, j), for each head. Floating dtypes.
struct SampledMatmulArgs {
  PatternView pattern;
  int64_t heads;
  int64_t dim;
  Dtype dtype;
  const void* q;  // [batch * rows, heads, dim]
  const void* k;  // [batch * columns, heads, dim]
  void* out;      // [nnz, heads]
};

}  // namespace sparseloom
