// Columns of numbers and dates, whose spelling differs between countries.
#pragma once

#include <map>

#include "training/data/files/table.h"
#include "training/data/values/cell.h"

namespace sparseloom::training {

/// What the config says about spelling. What it leaves open is worked out from each file.
struct Spelling {
  MissingValues missing;
  std::optional<bool> decimal_comma;
  std::optional<bool> day_first;
};

enum class Quantity { kNumber, kDate, kTime };

/// "1,234" and "01/02/2024" have two readings each. The first value of a column that has only one
/// settles it for that file. Failing that the other columns do, and failing that it is an error.
class QuantityReader {
 public:
  explicit QuantityReader(Spelling spelling) : spelling_(std::move(spelling)) {}

  /// NaN where a value is missing.
  std::vector<double> read(const Block& block, size_t column, Quantity quantity);

 private:
  Spelling spelling_;
  std::string file_;
  std::map<std::pair<size_t, Quantity>, std::optional<bool>> conventions_;
};

/// Whether the text is such a quantity under either convention.
bool could_be(Quantity quantity, std::string_view text);

}  // namespace sparseloom::training
