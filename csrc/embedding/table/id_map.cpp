#include "csrc/embedding/table/id_map.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>

#include "csrc/core/parallel.h"

namespace sparseloom {
namespace {

/// Under a capacity, the sightings are forgotten when they outnumber both of these.
constexpr int64_t kSightingsPerRow = 4;
constexpr int64_t kSightingsAlwaysKept = int64_t{1} << 20;

}  // namespace

uint64_t FlatIdMap::position_of(int64_t id) const {
  uint64_t position = home_of(id);
  while (cells_[position].id != id && cells_[position].value != kAbsent) {
    position = (position + 1) & (cells_.size() - 1);
  }
  return position;
}

// Most ids are in their home cell. The others are listed, since a branch would be mispredicted.
void FlatIdMap::find(std::span<const int64_t> ids, int64_t* __restrict values) const {
  constexpr size_t kBlock = 256;
  const Cell* cells = cells_.data();
  std::array<const Cell*, kBlock> homes{};
  const auto request = [&](size_t i) {
    homes[i % kBlock] = cells + home_of(ids[i]);
    __builtin_prefetch(homes[i % kBlock], /*rw=*/0, /*locality=*/2);
  };
  for (size_t i = 0; i < std::min(kBlock, ids.size()); ++i) {
    request(i);
  }
  std::array<size_t, 2 * kBlock> displaced{};
  for (size_t i = 0; i < ids.size();) {
    size_t count = 0;
    for (const size_t end = std::min(i + displaced.size(), ids.size()); i < end; ++i) {
      const Cell* home = homes[i % kBlock];
      if (i + kBlock < ids.size()) {
        request(i + kBlock);
      }
      __builtin_prefetch(homes[(i + kBlock / 8) % kBlock]);  // The first request may be dropped.
      if (values[i] != kNoRow) {
        const size_t is_displaced = (home->id != ids[i]) & (home->value != kAbsent);
        __builtin_prefetch(home + is_displaced);
        values[i] = home->value;
        displaced[count] = i;
        count += is_displaced;
      }
    }
    for (const size_t position : std::span(displaced).first(count)) {
      values[position] = find(ids[position]);
    }
  }
}

void FlatIdMap::set(int64_t id, int64_t value) {
  if (3 * size_ >= std::ssize(cells_)) {
    for (const Cell& cell : std::exchange(cells_, Cells(2 * cells_.size()))) {
      if (cell.value != kAbsent) {
        cells_[position_of(cell.id)] = cell;
      }
    }
  }
  Cell& cell = cells_[position_of(id)];
  size_ += cell.value == kAbsent;
  cell = {id, value};
}

void FlatIdMap::erase(int64_t id) {
  const uint64_t mask = cells_.size() - 1;
  uint64_t hole = position_of(id);
  if (cells_[hole].value == kAbsent) {
    return;
  }
  // Cells that were pushed past the hole move back into it, so that no search ends too early.
  for (uint64_t next = (hole + 1) & mask; cells_[next].value != kAbsent; next = (next + 1) & mask) {
    if (((next - home_of(cells_[next].id)) & mask) >= ((next - hole) & mask)) {
      cells_[std::exchange(hole, next)] = cells_[next];
    }
  }
  cells_[hole] = {};
  --size_;
}

std::vector<std::pair<int64_t, int64_t>> FlatIdMap::items() const {
  std::vector<std::pair<int64_t, int64_t>> result;
  for (const Cell& cell : cells_) {
    if (cell.value != kAbsent) {
      result.emplace_back(cell.id, cell.value);
    }
  }
  std::ranges::sort(result);
  return result;
}

IdMap::IdMap(int64_t admit_after, std::optional<int64_t> capacity)
    : admit_after_(admit_after), capacity_(capacity) {}

IdMap::IdMap(int64_t admit_after, std::optional<int64_t> capacity, Snapshot snapshot)
    : admit_after_(admit_after),
      capacity_(capacity),
      ids_(std::move(snapshot.ids)),
      last_used_(std::move(snapshot.last_used)) {
  TORCH_CHECK(size() <= capacity_.value_or(size()), "a dynamic table with a capacity of ",
              *capacity_, " cannot load ", size(), " rows");
  TORCH_CHECK(
      last_used_.size() == ids_.size() && snapshot.sightings.size() == snapshot.sighted_ids.size(),
      "a dynamic table's last_used and sightings must be as long as its ids and sighted_ids");
  for (int64_t row = 0; row < size(); ++row) {
    rows_.set(ids_[row], row);
    TORCH_CHECK(rows_.size() == row + 1, "a dynamic table's ids must be unique, but position ", row,
                " repeats ", ids_[row]);
  }
  for (size_t i = 0; i < snapshot.sightings.size(); ++i) {
    sightings_.set(snapshot.sighted_ids[i],
                   std::clamp<int64_t>(snapshot.sightings[i], 0, admit_after_));
  }
}

IdMap::Snapshot IdMap::snapshot() const {
  Snapshot result{ids_, last_used_};
  for (const auto& [id, count] : sightings_.items()) {
    result.sighted_ids.push_back(id);
    result.sightings.push_back(count);
  }
  return result;
}

void IdMap::find(const Entries& entries) const {
  constexpr int64_t kSearchCost = 16;
  parallel_for(std::ssize(entries.ids), kSearchCost, [&](int64_t begin, int64_t end) {
    rows_.find(entries.ids.subspan(begin, end - begin), entries.rows + begin);
  });
}

std::vector<int64_t> IdMap::admit(std::span<const Entries> features, int64_t step) {
  std::vector<std::pair<const Entries*, size_t>> unknown;
  for (const Entries& entries : features) {
    for (size_t i = 0; i < entries.ids.size(); ++i) {
      if (entries.rows[i] == kUnknownRow) {
        unknown.emplace_back(&entries, i);
      } else if (capacity_ && entries.rows[i] >= 0) {
        last_used_[entries.rows[i]] = step;
      }
    }
  }
  std::vector<int64_t> admitted;
  for (const auto& [entries, i] : unknown) {
    const int64_t id = entries->ids[i];
    if (rows_.find(id) != FlatIdMap::kAbsent ||
        !has_earned_a_row(id, entries->sightings == nullptr ? 1 : entries->sightings[i])) {
      continue;
    }
    if (const int64_t row = take_row(step); row != kUnknownRow) {
      ids_[row] = id;
      last_used_[row] = step;
      rows_.set(id, row);
      sightings_.erase(id);
      admitted.push_back(row);
    } else if (admit_after_ > 1) {
      sightings_.set(id, admit_after_ - 1);  // It waits for a row until it is seen again.
    }
  }
  for (const auto& [entries, i] : unknown) {
    entries->rows[i] = rows_.find(entries->ids[i]);
  }
  if (capacity_ && sightings_.size() > kSightingsAlwaysKept &&
      sightings_.size() / kSightingsPerRow > *capacity_) {
    sightings_ = {};
  }
  return admitted;
}

bool IdMap::has_earned_a_row(int64_t id, int64_t sightings) {
  const int64_t before = std::max<int64_t>(sightings_.find(id), 0);
  if (sightings >= admit_after_ - before) {
    return true;
  }
  sightings_.set(id, before + sightings);
  return false;
}

int64_t IdMap::take_row(int64_t step) {
  if (size() != capacity_) {
    ids_.emplace_back();
    last_used_.emplace_back();
    return size() - 1;
  }
  while (exhausted_step_ != step) {
    if (eviction_queue_.empty()) {
      queue_oldest_rows(step);
      continue;
    }
    const auto [last_used, row] = eviction_queue_.back();
    eviction_queue_.pop_back();
    if (last_used_[row] == last_used) {
      rows_.erase(ids_[row]);
      return row;
    }
  }
  return kUnknownRow;
}

// Any row used later is newer than all that are queued, so the order is exactly that of least
// recent use. One scan of the table serves an eighth of it, and a use costs a single store.
void IdMap::queue_oldest_rows(int64_t step) {
  std::vector<std::pair<int64_t, int64_t>> idle;
  for (int64_t row = 0; row < size(); ++row) {
    if (last_used_[row] != step) {
      idle.emplace_back(last_used_[row], row);
    }
  }
  if (idle.empty()) {
    exhausted_step_ = step;
  }
  const auto cut = idle.begin() + std::min(std::ssize(idle), ceil_div(size(), 8));
  std::ranges::nth_element(idle, cut);
  eviction_queue_.assign(idle.begin(), cut);
  std::ranges::sort(eviction_queue_, std::greater{});
}

}  // namespace sparseloom
