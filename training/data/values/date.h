// Dates and times, as seconds since 1970.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sparseloom::training {

/// A date, perhaps with a time, as its wall clock showed it. A number is a spreadsheet's count of
/// days (five digits), YYYYMMDD, or a Unix time in seconds or their thousandths, millionths or
/// billionths.
std::optional<double> parse_date(std::string_view text, bool day_first);

/// A value that puts events in order: a date in UTC, or any number as it is.
std::optional<double> parse_time(std::string_view text, bool day_first);

inline const std::vector<std::string> kDateParts = {"year", "month", "day", "weekday", "hour"};

/// One of kDateParts. Monday is weekday 1.
int date_part(double seconds, std::string_view part);

}  // namespace sparseloom::training
