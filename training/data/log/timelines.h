// Each user's items, on disk.
#pragma once

#include <array>
#include <cmath>

#include "training/data/item_lists.h"
#include "training/data/schema.h"
#include "training/io/storage/record_file.h"

namespace sparseloom::training {

/// One row of a log.
struct Click {
  double time = NAN;
  int32_t user = 0;
  int32_t item = 0;
  Split split = Split::kTrain;
  bool is_former = false;  ///< from an earlier run, which kept only its user's last time
};

/// Views of one user's items, the earliest first.
struct Timeline {
  std::span<const int32_t> items;
  std::array<size_t, 4> starts = {};  ///< of each split, and then the end
  double first_time = NAN;
  double last_time = NAN;

  std::span<const int32_t> before(Split split) const {
    return items.first(starts[static_cast<size_t>(split)]);
  }
  std::span<const int32_t> of(Split split) const {
    const auto index = static_cast<size_t>(split);
    return items.subspan(starts[index], starts[index + 1] - starts[index]);
  }
};

class Timelines {
 public:
  /// Consecutive users, with a few thousand items among them.
  struct Chunk {
    int32_t first_user = 0;
    ItemLists lists;            ///< three for each user, by Split
    std::vector<double> times;  ///< each user's first and last

    int32_t end_user() const { return first_user + static_cast<int32_t>(lists.size() / 3); }
    Timeline operator[](int32_t user) const;
    void fields(auto& archive) { archive(first_user, lists, times); }
  };

  Timelines() = default;
  explicit Timelines(RecordFile file) : file_(std::move(file)) {}

  /// Those of the next user, in order of their splits.
  void add(std::span<const Click> clicks);
  /// Follows the last `add`.
  void flush();

  size_t chunks() const { return places_.size(); }
  Chunk read(size_t chunk) const;
  /// `chunk` holds the items, and is replaced unless it has this user already.
  Timeline find(int32_t user, Chunk& chunk) const;

  uint64_t digest(uint64_t seed) const;
  RecordFile::Place save(RecordFile& file) const;
  static Timelines load(const RecordFile& file, const RecordFile::Place& place);

 private:
  std::optional<RecordFile> file_;
  std::vector<RecordFile::Place> places_;
  std::vector<int32_t> first_users_;
  Chunk pending_;
};

}  // namespace sparseloom::training
