// Which rank holds which rows. The plan is a pure function of the configuration, so ranks agree.
#pragma once

#include "csrc/embedding/table/table.h"

namespace sparseloom {

/// A dynamic table is split by buckets of ids, as the others are by rows.
constexpr int64_t kBuckets = 256;

/// Saved tables depend on this function, so it must never change.
constexpr int64_t bucket_of(int64_t id) {
  return static_cast<int64_t>(random_bits(1, id) >> 32) % kBuckets;
}

/// The table's number of rows, or of buckets.
inline int64_t units_of(const TableConfig& config) {
  return config.dynamic ? kBuckets : config.vocabulary_size;
}

/// Where one table lives. A key is a row of the whole table, or an id of a dynamic one.
struct Layout {
  Placement placement;  // never Auto
  int64_t rank = 0;     // of a whole table
  int64_t ranks;
  int64_t units;
  bool is_dynamic;

  bool is_sharded() const { return placement != Placement::Replicated; }
  /// Nothing for a replicated table.
  std::optional<Shard> shard_of(int64_t holder) const;
  /// For a table that is split by rows.
  int64_t owner_of(int64_t key) const {
    return (is_dynamic ? bucket_of(key) : key) * ranks / units;
  }
};

struct Plan {
  std::vector<Layout> layouts;
  std::string text;
};

/// Takes checked tables, each with the number of ids that one rank looks up in it for a batch.
Plan make_plan(std::span<const TableConfig> tables, std::span<const double> lookups, int64_t ranks);

}  // namespace sparseloom
