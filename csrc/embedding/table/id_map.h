// Which row of a dynamic table belongs to which id. All of this lives in host memory.
#pragma once

#include <sparseloom/detail/random.h>

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "csrc/core/huge_pages.h"
#include "csrc/embedding/table/views.h"

namespace sparseloom {

/// A hash map from any 64-bit id to a number that is not negative. Unlike the standard one it is
/// flat, so that a batch of searches can request its cells from memory ahead of time.
class FlatIdMap {
 public:
  static constexpr int64_t kAbsent = kUnknownRow;

  int64_t size() const { return size_; }
  int64_t find(int64_t id) const { return cells_[position_of(id)].value; }
  /// The same for many ids, except where a value is kNoRow.
  void find(std::span<const int64_t> ids, int64_t* values) const;
  void set(int64_t id, int64_t value);
  void erase(int64_t id);
  /// In increasing order of id.
  std::vector<std::pair<int64_t, int64_t>> items() const;

 private:
  struct Cell {
    int64_t id = 0;
    int64_t value = kAbsent;
  };
  using Cells = std::vector<Cell, HugePageAllocator<Cell>>;

  uint64_t home_of(int64_t id) const { return mix_bits(id) & (cells_.size() - 1); }
  uint64_t position_of(int64_t id) const;

  Cells cells_ = Cells(16);
  int64_t size_ = 0;
};

class IdMap {
 public:
  /// Everything that decides the map's future.
  struct Snapshot {
    std::vector<int64_t> ids;        // of each row
    std::vector<int64_t> last_used;  // the step, for each row; kept up only under a capacity
    std::vector<int64_t> sighted_ids;
    std::vector<int64_t> sightings;  // of each sighted id, which has no row yet
  };

  /// The entries of one feature.
  struct Entries {
    std::span<const int64_t> ids;
    int64_t* rows;             // kNoRow marks those to skip
    const int64_t* sightings;  // that each entry stands for, or null for one
  };

  IdMap(int64_t admit_after, std::optional<int64_t> capacity);
  /// Throws if the snapshot is inconsistent or exceeds the capacity.
  IdMap(int64_t admit_after, std::optional<int64_t> capacity, Snapshot snapshot);

  int64_t size() const { return std::ssize(ids_); }
  const std::vector<int64_t>& ids() const { return ids_; }
  Snapshot snapshot() const;

  /// Sets each entry's row, or kUnknownRow.
  void find(const Entries& entries) const;

  /// Takes entries whose rows are up to date. Counts the sightings of the unknown ones, admits
  /// those seen often enough, and fills their rows in. Returns the rows that got a new id. A row
  /// that the entries use is never evicted.
  std::vector<int64_t> admit(std::span<const Entries> features, int64_t step);

 private:
  bool has_earned_a_row(int64_t id, int64_t sightings);
  /// A new row, an evicted one, or kUnknownRow.
  int64_t take_row(int64_t step);
  void queue_oldest_rows(int64_t step);

  int64_t admit_after_;
  std::optional<int64_t> capacity_;
  FlatIdMap rows_;
  FlatIdMap sightings_;
  std::vector<int64_t> ids_;
  std::vector<int64_t> last_used_;
  /// (last used, row) with the oldest last. A row that has been used since is skipped.
  std::vector<std::pair<int64_t, int64_t>> eviction_queue_;
  int64_t exhausted_step_ = -1;  // one that found every row in use
};

}  // namespace sparseloom
