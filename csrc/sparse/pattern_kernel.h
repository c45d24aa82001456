#pragma once

#include "csrc/core/check_kernel.h"
#include "csrc/core/kernel.h"

namespace sparseloom {

/// Flat CSR indices of `batch` matrices, each `rows` x `columns`. On the CPU they have passed their
/// checks; on CUDA the checks precede the kernel on its stream.
struct PatternView {
  Indices crow;  // [batch * rows + 1]
  Indices col;   // [nnz]
  int64_t batch;
  int64_t rows;
  int64_t columns;
  int64_t nnz;

  SPARSELOOM_HOST_DEVICE int64_t flat_rows() const { return batch * rows; }
  SPARSELOOM_HOST_DEVICE int64_t flat_columns() const { return batch * columns; }

  /// Where the matrix of a flat row starts in a dense operand with `batch * columns` rows.
  SPARSELOOM_HOST_DEVICE int64_t column_base(int64_t flat_row) const {
    return batch == 1 ? 0 : flat_row / rows * columns;
  }
};

/// The flat row of each entry.
struct EntryRowsArgs {
  Indices crow;  // [rows + 1]
  int64_t rows;
  int64_t nnz;
  int64_t* out;  // [nnz]
};

/// Transposes each matrix by a stable sort on columns, which need not be sorted or unique.
struct TransposeArgs {
  PatternView pattern;
  MutableIndices crow;  // [batch * columns + 1]
  MutableIndices col;   // [nnz]
  int64_t* order;       // [nnz], where each entry of the transpose is in `pattern`
  int64_t threads = 1;  // of the CPU
};

/// Turns COO tuples into row-major positions, checking that they are in range, sorted and unique.
/// The product of the sizes fits in int64. A fault's position counts tuples.
struct LinearizeArgs {
  static constexpr int64_t kMaxRank = 64;

  Indices indices;  // [nnz, rank]
  int64_t nnz;
  int64_t rank;
  int64_t sizes[kMaxRank];
  int64_t* out;  // [nnz]
  Fault* fault;
};

}  // namespace sparseloom
