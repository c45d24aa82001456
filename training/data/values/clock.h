// Numbers that stand for dates, and the order of a column of times.
#pragma once

#include <optional>
#include <span>
#include <variant>

#include "training/io/values/cell.h"

namespace sparseloom::training {

/// Wide enough for every digit of a time in nanoseconds.
using Ticks = long double;

/// What a cell of dates or times holds: nothing, a date, or a number that may stand for one.
using Stamp = std::variant<std::monostate, Moment, Ticks>;

enum class Notation : int32_t {
  kNone,
  kDigits,  ///< 20240131, perhaps followed by the hour, minute and second
  kDays,    ///< a spreadsheet's
  kUnixSeconds,
  kUnixMilliseconds,
  kUnixMicroseconds,
  kUnixNanoseconds
};

/// The notation in which the number alone is a likely date. There is at most one.
Notation likely_notation(Ticks number);

std::optional<Moment> moment_of(Ticks number, Notation notation);

/// Reads the numbers of a block as dates. Most of them show the notation; the others may be in
/// another, or far from today, as 1971 is in milliseconds.
class NumberDates {
 public:
  /// `trained` is the column's notation in the first training rows, if it had one.
  NumberDates(std::span<const Stamp> stamps, Notation trained);

  Notation usual() const { return usual_; }
  /// The share of the numbers that are likely dates.
  double likely_share() const { return likely_share_; }
  Notation notation_of(Ticks number) const;

 private:
  Notation usual_ = Notation::kNone;
  double likely_share_ = 1;
};

/// The date of a number in a run of format 1, where each number alone decides.
std::optional<Moment> moment_in_format_1(Ticks number);

/// What the times of the training rows turned out to be. Later ones are read to match.
struct Clock {
  enum class Kind : int32_t { kUnknown, kDates, kCounts };

  Kind kind = Kind::kUnknown;
  Notation notation = Notation::kNone;  ///< of dates that are numbers
  double largest = 0;                   ///< of the first counts

  /// From the first rows: dates if they look like dates, and else numbers that only give an order.
  static Clock like(std::span<const Stamp> stamps);
};

/// Puts the stamps of a file on a clock's scale, where a date is its seconds since 1970.
class ClockReader {
 public:
  /// Starts on a block of rows.
  void look_at(std::span<const Stamp> stamps, const Clock& clock);
  /// Nothing for a stamp that cannot be compared with the others.
  std::optional<double> read(const Stamp& stamp);

 private:
  std::optional<Moment> date_of(Ticks number);

  Clock clock_;
  std::optional<NumberDates> numbers_;
  // A count that grows from one likely range of dates to the next passes through unlikely ones.
  bool has_unlikely_ = false;
  bool has_other_notation_ = false;
};

}  // namespace sparseloom::training
