#pragma once

#include "csrc/core/kernel.h"

namespace sparseloom {

/// Sums each row. All dtypes; integers wrap around.
struct SumArgs {
  Indices crow;   // [rows + 1]
  Indices order;  // [nnz], where each entry's value is; null for in place
  int64_t rows;
  int64_t nnz;
  int64_t heads;
  Dtype dtype;
  const void* values;  // [nnz, heads]
  void* out;           // [rows, heads]
};

}  // namespace sparseloom
