// The product C = A @ B of sparse matrices, for each matrix of a batch and each head.
#pragma once

#include <functional>

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// An entry of A costs about a mean row of B.
inline int64_t cost_of_an_entry_times(const PatternView& b) {
  return 1 + b.nnz / (b.flat_rows() + 1);
}

/// Whether the CPU has nothing to gain from prefetching the rows of B.
inline bool stays_in_cache(const PatternView& b) { return b.nnz < 1 << 15; }

/// Finds the pattern of C. Only for the CPU; a GPU sorts the terms with torch.
struct ProductPatternArgs {
  PatternView a;
  PatternView b;
  int64_t* crow;  // [batch * rows + 1]
  std::function<MutableIndices(int64_t nnz)> allocate_col;
};

/// C has every place that a term reaches; if not, the values are wrong but stay in bounds. A and B
/// may repeat a place, and C may not.
struct ProductPatterns {
  PatternView a;
  PatternView b;
  PatternView c;
  int64_t heads;
  Dtype dtype;  // a math type
};

/// `c[i, j] = the sum over k of a[i, k] * b[k, j]`.
struct ProductArgs {
  ProductPatterns patterns;
  const void* a;  // [a.nnz, heads]
  const void* b;
  void* c;
};

/// `a[i, k] = the sum over j of c[i, j] * b[k, j]`, which gives the gradient of A. That of B is the
/// same on the transposes.
struct ProductBackwardArgs {
  ProductPatterns patterns;
  const void* c;  // [c.nnz, heads]
  const void* b;
  void* a;
};

}  // namespace sparseloom
