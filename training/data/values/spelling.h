// How a data set writes its values, and which of them stand for none.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "training/io/values/cell.h"

namespace sparseloom::training {

/// The spellings of a missing value. An empty cell is always one.
class MissingValues {
 public:
  MissingValues() = default;
  /// Unless `is_literal`, a listed -999 is also -999.0.
  explicit MissingValues(std::vector<std::string> spellings, bool is_literal = false);
  /// NA, NULL, dashes and the like.
  static MissingValues usual();

  bool contains(std::string_view text) const {
    return text.empty() || (may_contain(text[0]) && is_listed(text));
  }
  bool contains(const Cell& cell) const {
    return cell.is_text() ? contains(cell.text()) : lists_values_ && is_listed(cell.spelled());
  }
  bool empty() const { return spellings_.empty(); }
  bool may_contain(char first) const { return first_bytes_[static_cast<unsigned char>(first)]; }

 private:
  bool is_listed(std::string_view text) const;

  std::vector<std::string> spellings_;
  std::array<bool, 256> first_bytes_{};  // of the spellings
  bool is_literal_ = true;
  bool lists_values_ = false;  // that a cell of another type than text could have
};

/// What the config says about spelling. What it leaves open is worked out from each file.
struct Spelling {
  MissingValues missing = MissingValues::usual();  ///< among numbers and dates
  MissingValues missing_ids;                       ///< among ids and classes, where NA is Namibia
  /// Further spellings of no value, by the loose name of their column.
  std::map<std::string, MissingValues> missing_in;
  std::optional<bool> decimal_comma;
  std::optional<bool> day_first;
  std::optional<bool> time_is_date;
  /// A run in format 1 goes on reading values as it was trained to; docs/formats.md says how.
  bool is_format_1 = false;
};

}  // namespace sparseloom::training
