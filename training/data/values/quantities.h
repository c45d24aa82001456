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
  /// Further spellings of no value, by the name of their column.
  std::map<std::string, std::vector<std::string>> missing_in;

  /// Empties the cells that `missing_in` lists.
  void clear_missing_in(Block& block) const;
};

enum class Quantity { kNumber, kDate, kTime };

/// How the columns that could be read in two ways turned out to be spelled.
struct Conventions {
  struct Entry {
    std::string column;
    Quantity quantity = Quantity::kNumber;
    bool is_alternative = false;  ///< a decimal comma, or the day before the month

    void fields(auto& archive) { archive(column, quantity, is_alternative); }
  };
  std::vector<Entry> entries;

  std::optional<bool> find(const std::string& column, Quantity quantity) const;
  void fields(auto& archive) {
    if (archive.has_more()) {  // The oldest runs end before this.
      archive(entries);
    }
  }
};

/// "1,234" and "01/02/2024" have two readings each. The first value of a column that has only one
/// settles it for that file. Failing that the other columns do, then the column's spelling in an
/// earlier file, and failing that it is an error.
class QuantityReader {
 public:
  explicit QuantityReader(Spelling spelling, Conventions earlier = {})
      : spelling_(std::move(spelling)), earlier_(std::move(earlier)) {}

  /// NaN where a value is missing.
  std::vector<double> read(const Block& block, size_t column, Quantity quantity);
  /// Each column's in the first file that settled it.
  const Conventions& conventions() const { return earlier_; }

 private:
  bool settle_and_keep(const Block& block, size_t column, size_t row, Quantity quantity);

  Spelling spelling_;
  Conventions earlier_;
  std::string file_;
  std::map<std::pair<size_t, Quantity>, std::optional<bool>> conventions_;
};

/// Whether the text reads only under the alternative convention, or only under the usual one.
std::optional<bool> only_reading(Quantity quantity, std::string_view text);

/// Whether the text is such a quantity under either convention.
bool could_be(Quantity quantity, std::string_view text);

}  // namespace sparseloom::training
