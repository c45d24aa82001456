// Messages along entries, which are made again wherever they are needed and never stored.
//
// For the entry e = (i, j) and the feature f of head h, with a leaky ReLU as `bend`:
//   z = sources[j, f] + targets[i, f] + (edges[e] @ projection)[f]
//   F = the sum over e and f of weights[e, h] * y[i, f] * bend(z)
// The aggregate is dF/dy, the scores are dF/dweights, and the gradients of both follow from dF/dz.
#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// All of a math type. The width is `heads * dim`.
struct MessageInputs {
  PatternView walk;  // the pattern, or its transpose
  Indices order;     // for the transpose, where each of its entries is in the pattern; else null
  int64_t heads;
  int64_t dim;
  int64_t edge_dim;
  Dtype dtype;
  double slope;
  const void* weights;     // [nnz, heads], or null for ones
  const void* y;           // [batch * rows, width]
  const void* sources;     // [batch * columns, width]
  const void* targets;     // [batch * rows, width], or null
  const void* edges;       // [nnz, edge_dim], or null
  Indices edge_rows;       // [nnz], where each entry is in `edges`; null for in place
  const void* projection;  // [edge_dim, width], or null if `edges` have the width
  /// [batch * rows, width], or null. With it, F has only the terms whose `weights * bend(z)` it is.
  const void* extremes;
  bool is_y_shared = false;  // so that its one row serves all; not with `extremes`

  SPARSELOOM_HOST_DEVICE int64_t width() const { return heads * dim; }
  SPARSELOOM_HOST_DEVICE bool is_transposed() const { return order.data != nullptr; }
  SPARSELOOM_HOST_DEVICE int64_t place_of(int64_t entry) const {
    return is_transposed() ? order[entry] : entry;
  }
  SPARSELOOM_HOST_DEVICE int64_t edge_row_of(int64_t place) const {
    return edge_rows.data != nullptr ? edge_rows[place] : place;
  }
};

/// Sums over each row of the walk. Each is [its flat rows, width], and one may be null.
struct MessageSumsArgs {
  MessageInputs inputs;
  void* values;     // of `weights * bend(z)`
  void* gradients;  // of dF/dz
};

/// The largest or smallest `weights * bend(z)` of each row: NaN if any is, and 0 in an empty row.
struct MessageExtremesArgs {
  MessageInputs inputs;
  bool is_minimum;
  void* out;   // [batch * rows, width]
  void* ties;  // the same: how many messages reach it
};

/// dF/dweights.
struct MessageScoresArgs {
  MessageInputs inputs;
  void* out;  // [nnz, heads]
};

/// dF/dz of `count` entries, from `first` on.
struct EdgeGradientsArgs {
  MessageInputs inputs;
  int64_t first;
  int64_t count;
  Indices out_rows;  // [count], where each goes in `out`; null for in place
  void* out;         // [count, width]
};

}  // namespace sparseloom
