// A log of who took which item, as it is learned and stored.
#pragma once

#include "training/data/log/timelines.h"
#include "training/data/rows.h"
#include "training/data/vocabulary.h"

namespace sparseloom::training {

/// The users or the items. They are numbered in the order of their ids, so the order of the rows
/// plays no part.
struct Party {
  Vocabulary ids;
  std::vector<int64_t> counts;  ///< of training rows
  /// Whether the features tell it from one that is new: it has training rows, or attributes.
  std::vector<uint8_t> is_known;
  Rows features;  ///< with one more row, for an id that is none of these

  int32_t nobody() const { return ids.size(); }
  /// `nobody()` if it is not here.
  int32_t find(std::string_view id) const {
    const int32_t index = ids.find(id);
    return index == Vocabulary::kUnknown ? nobody() : index;
  }
  bool knows(int32_t index) const { return index < nobody() && is_known[index] != 0; }

  void fields(auto& archive) { archive(ids, counts, is_known, features); }
};

/// Rows of another file than the log. Items that the log lacks are numbered after its own.
struct FurtherRows {
  Vocabulary users;
  Timelines timelines;
  int64_t rows = 0;
};

struct Log {
  Party users;
  Party items;
  Timelines timelines;
  std::array<int64_t, 3> rows = {};  ///< by Split
  /// Those of a test file, which are no part of anyone's history.
  FurtherRows test;

  const Party& of(Side side) const { return side == Side::kUser ? users : items; }

  uint64_t digest(uint64_t seed) const;
  RecordFile::Place save(RecordFile& file) const;
  static Log load(const RecordFile& file, const RecordFile::Place& place);
};

}  // namespace sparseloom::training
