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

/// For each table. Keys may be undefined, and those on a GPU must ascend. It waits for that once.
std::vector<Grouping> group_by_owner(std::span<const at::Tensor> keys,
                                     std::span<const Layout> layouts);
/// For tables that are split by rows and not dynamic: how many of each one's ascending keys each
/// rank holds.
std::vector<std::vector<int64_t>> count_by_owner_composed(std::span<const at::Tensor> keys,
                                                          std::span<const Layout> layouts);

/// What one batch needs of one sharded table.
struct Route {
  at::Tensor keys;                    // [distinct], grouped by owner
  std::vector<int64_t> counts;        // for each rank
  std::vector<at::Tensor> positions;  // for each feature, where in `keys` each entry is, or kNoRow
};

using TableFeatures = std::vector<const Entries*>;

/// For each table. A dynamic table's results are on the CPU. The number of waits for a GPU does not
/// grow with the other tables.
std::vector<Route> route(std::span<const TableFeatures> features, std::span<const Layout> layouts);
/// For tables that are not dynamic, and have features. It leaves out the counts.
std::vector<Route> route_composed(std::span<const TableFeatures> features,
                                  std::span<const Layout> layouts);

}  // namespace sparseloom
