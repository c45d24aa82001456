// Columns of numbers and dates, whose spelling differs between countries.
#pragma once

#include <map>

#include "training/data/values/clock.h"
#include "training/data/values/spelling.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {

enum class Quantity { kNumber, kDate, kTime };

/// How the columns that could be read in two ways turned out to be spelled.
struct Conventions {
  struct Entry {
    std::string column;
    Quantity quantity = Quantity::kNumber;
    bool is_alternative = false;  ///< a decimal comma, or the day before the month

    void fields(auto& archive) { archive(column, quantity, is_alternative); }
  };
  struct DateNotation {
    std::string column;
    Notation notation = Notation::kNone;

    void fields(auto& archive) { archive(column, notation); }
  };
  std::vector<Entry> entries;
  std::vector<DateNotation> notations;  ///< of dates that are numbers

  std::optional<bool> find(const std::string& column, Quantity quantity) const;
  Notation notation_of(const std::string& column) const;
  void fields(auto& archive) {
    // Older runs end before one or both.
    if (archive.has_more()) {
      archive(entries);
    }
    if (archive.has_more()) {
      archive(notations);
    }
  }
};

/// "1,234" and "01/02/2024" have two readings each. The first value of a column that has only one
/// settles it for that file. Failing that the other columns do, then the column's spelling in an
/// earlier file, and failing that it is an error.
class QuantityReader {
 public:
  /// With the conventions and the clock of the training files, if those have been read.
  explicit QuantityReader(Spelling spelling, std::optional<Conventions> trained = {},
                          Clock clock = {})
      : spelling_(std::move(spelling)),
        is_trained_(trained.has_value()),
        earlier_(std::move(trained).value_or(Conventions{})),
        clock_(clock) {}

  /// NaN where a value is missing.
  std::vector<double> numbers(const Block& block, size_t column);
  std::vector<std::optional<Moment>> dates(const Block& block, size_t column);
  /// Values that put rows in order, and are equal for all spellings of a moment. NaN where missing.
  std::vector<double> times(const Block& block, size_t column);

  /// Each column's in the first file that settled it.
  const Conventions& conventions() const { return earlier_; }
  const Clock& clock() const { return clock_; }

 private:
  /// Text in the column's convention, which this settles when it first matters.
  template <typename Parse>
  auto parse_text(const Block& block, size_t column, size_t row, Quantity quantity,
                  std::optional<bool>& convention, const Parse& parse);
  std::optional<bool>& convention_of(const Block& block, size_t column, Quantity quantity);
  bool settle(const Block& block, size_t column, size_t row, Quantity quantity) const;
  std::vector<Stamp> stamps(const Block& block, size_t column, Quantity quantity);

  Spelling spelling_;
  bool is_trained_;
  Conventions earlier_;
  Clock clock_;
  // Of the present file:
  std::string file_;
  std::map<std::pair<size_t, Quantity>, std::optional<bool>> conventions_;
  ClockReader clock_reader_;
};

/// Whether the text reads only under the alternative convention, or only under the usual one.
std::optional<bool> only_reading(Quantity quantity, std::string_view text);

/// Whether the text is such a quantity under either convention. A number is no date here.
bool could_be(Quantity quantity, std::string_view text);

/// Empties the cells that `Spelling::missing_in` lists.
void clear_missing_in(const Spelling& spelling, Block& block);

}  // namespace sparseloom::training
