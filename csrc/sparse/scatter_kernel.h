// Backward passes that add to the gradient of each entry's column as they walk the rows. Only for
// the CPU. A walk over the transpose would read each entry's weights at random, which costs as much
// as the rest of it.
#pragma once

#include "csrc/sparse/messages_kernel.h"

namespace sparseloom {

/// Each thread has a gradient of its own, which must stay in cache, and be worth adding up.
inline bool is_scatter_faster(const PatternView& pattern, int64_t row_bytes, int64_t threads) {
  constexpr int64_t kMostBytes = 8 << 20;
  constexpr int64_t kFewestUses = 8;
  return pattern.flat_columns() <= kMostBytes / row_bytes &&
         pattern.nnz / (kFewestUses * threads) >= pattern.flat_columns();
}

/// Both gradients of `A @ x`, in a math type.
struct MatmulScatterArgs {
  PatternView pattern;
  int64_t heads;  // a multiple of 4
  int64_t dim;
  Dtype dtype;
  const void* values;  // [nnz, heads]
  const void* x;       // [batch * columns, heads, dim]
  const void* grad;    // [batch * rows, heads, dim]
  void* grad_values;
  void* grad_x;
};

/// The sums over each row, both of which may be null, and dF/dsources. Not with `extremes`.
struct MessageScatterArgs {
  MessageSumsArgs rows;
  void* grad_sources;
};

}  // namespace sparseloom
