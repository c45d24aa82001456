// Dates as people write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "training/io/values/cell.h"

namespace sparseloom::training {

inline constexpr int64_t kMicroseconds = 1'000'000;  ///< in a second

inline double seconds_of(Moment moment) {
  return static_cast<double>(moment.microseconds) / kMicroseconds;
}

/// Rounds towards minus infinity, so that it serves before 1970 too.
inline int64_t floor_divide(int64_t value, int64_t by) { return value / by - (value % by < 0); }

/// In seconds since 1970; nothing if there is no such day.
std::optional<int64_t> midnight(int year, int month, int day);

/// A date, perhaps with a time. Without an offset, it is in UTC.
std::optional<Moment> parse_date(std::string_view text, bool day_first);

/// As in "2024-01-31 13:05:00+01:00".
std::string write_date(Moment moment, bool with_clock);

inline const std::vector<std::string> kDateParts = {"year", "month", "day", "weekday", "hour"};

/// One of kDateParts. Monday is weekday 1.
int date_part(int64_t seconds, std::string_view part);

}  // namespace sparseloom::training
