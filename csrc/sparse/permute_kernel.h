#pragma once

#include "csrc/core/kernel.h"

namespace sparseloom {

/// `out[i] = values[order[i]]`, or with `is_inverse`, `out[order[i]] = values[i]`. Only for the
/// CPU, where torch's own ops make a call for each entry and do not request memory ahead.
struct PermuteArgs {
  const int64_t* order;  // [count], a permutation
  int64_t count;
  int64_t entry_bytes;
  bool is_inverse;
  const void* values;  // [count, entry_bytes]
  void* out;           // the same
};

}  // namespace sparseloom
