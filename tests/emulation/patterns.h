// Patterns whose rows reach every strategy of the kernels.
#pragma once

#include "compare.h"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom::testing {

struct TestPattern {
  /// Rows of these lengths, with random columns. `columns` defaults to the longest row.
  explicit TestPattern(const Integers& lengths, Dtype index_dtype = Dtype::Int32, int64_t batch = 1,
                       int64_t columns = 0);

  PatternView view() const { return {crow.indices(), col.indices(), batch, rows, columns, nnz}; }
  int64_t flat_rows() const { return batch * rows; }
  int64_t flat_columns() const { return batch * columns; }
  int64_t start(int64_t row) const { return crow.indices()[row]; }

  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t nnz;
  Array crow;
  Array col;
};

struct TestTranspose {
  explicit TestTranspose(const TestPattern& original);

  TestPattern pattern;
  Array order;
};

/// Lengths just below, at and above each place where rows.cuh changes strategy for teams that are
/// `width` columns wide, and some short ones. Their number is even.
Integers threshold_lengths(int width);

/// A few rows for a group, and one each for a warp and a block, whatever the width.
Integers mixed_lengths();

/// Rows around the length from which blocks share one, and one with three parts.
Integers split_lengths();

/// `count` rows of `usual` entries each, among which are the others.
Integers among(int64_t count, int64_t usual, const Integers& others);

Array random_permutation(int64_t size);

}  // namespace sparseloom::testing
