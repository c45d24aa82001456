#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// `u[i] + v[j]` at each entry (i, j). All dtypes. One of `u` and `v` may be null, for zero.
struct EdgeScoresArgs {
  PatternView pattern;
  int64_t heads;
  Dtype dtype;
  const void* u;  // [batch * rows, heads]
  const void* v;  // [batch * columns, heads]
  void* out;      // [nnz, heads]
};

}  // namespace sparseloom
