#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

/// Where 64 consecutive entries of a union come from. Entry `i` of them is in A if bit `i` of
/// `in_a` is set, and is then A's entry `a_start + popcount(the lower bits)`. So a plan takes half
/// a byte for each entry, and replaying it reads both inputs in order.
struct PlanBlock {
  static constexpr int64_t kEntries = 64;

  uint64_t in_a;  // Bits past the union's end are clear.
  uint64_t in_b;
  int64_t a_start;
  int64_t b_start;

  /// Each entry that both sides have is counted twice in their starts.
  SPARSELOOM_HOST_DEVICE int64_t shared_before(int64_t block) const {
    return a_start + b_start - block * kEntries;
  }
};

/// The rows and the plan of the union of two patterns of one shape. Its columns come from
/// replaying the plan on theirs.
struct UnionArgs {
  PatternView a;
  PatternView b;
  MutableIndices crow;  // [batch * rows + 1], wide enough for a.nnz + b.nnz
  PlanBlock* plan;      // [ceil_div(a.nnz + b.nnz, 64)], zeroed; only the used blocks are kept
};

/// Where the entries that both sides of a union have are in each. Trusts the plan.
struct IntersectionArgs {
  const PlanBlock* plan;  // [ceil_div(nnz, 64)]
  int64_t nnz;            // of the union
  int64_t* a_positions;   // [a.nnz + b.nnz - nnz]
  int64_t* b_positions;   // the same
};

}  // namespace sparseloom
