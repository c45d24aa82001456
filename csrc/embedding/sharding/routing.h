// Sorting keys out by the rank that holds them. Host memory gets loops, and other devices the
// composed twins.
#pragma once

#include "csrc/embedding/sharding/plan.h"

namespace sparseloom {

/// Some keys, grouped by the rank that holds them.
struct Grouping {
  /// The positions of rank 0's keys, then rank 1's, and so on. Undefined for a replicated
  /// table, and may be undefined if the keys are in that order already.
  at::Tensor order;
  std::vector<int64_t> counts;  // for each rank
};

Grouping group_by_owner(const at::Tensor& keys, const Layout& layout);
/// For a table that is split by rows and not dynamic.
Grouping group_by_owner_composed(const at::Tensor& keys, const Layout& layout);

/// What one batch needs of one sharded table.
struct Route {
  at::Tensor keys;                    // [distinct], grouped by owner
  std::vector<int64_t> counts;        // for each rank
  std::vector<at::Tensor> positions;  // for each feature, where in `keys` each entry is, or kNoRow
};

/// Takes at least one feature. The results are on the CPU if the table is dynamic.
Route route(std::span<const Entries* const> features, const Layout& layout);
/// For a table that is not dynamic.
Route route_composed(std::span<const Entries* const> features, const Layout& layout);

}  // namespace sparseloom
