#include "training/data/values/clock.h"

#include <algorithm>
#include <array>

#include "training/io/values/date.h"

namespace sparseloom::training {
namespace {

constexpr Ticks kSpreadsheetEpoch = 25569;
constexpr Ticks kDaySeconds = 86400;
/// Unix times from 1973 to 2286 are likely. In no two units do those numbers overlap.
constexpr Ticks kEarliest = 1e8;
constexpr Ticks kLatest = 1e10;
constexpr Ticks kYear10000 = 253'402'300'800;

bool is_unix(Notation notation) { return notation >= Notation::kUnixSeconds; }

Ticks ticks_in_a_second(Notation unit) {
  constexpr std::array<Ticks, 4> kTicks = {1, 1e3, 1e6, 1e9};
  return kTicks[static_cast<int>(unit) - static_cast<int>(Notation::kUnixSeconds)];
}

std::optional<Moment> moment_of_digits(Ticks number) {
  if (number < 1900'00'00 || number >= 2200'00'00e6 || number != std::floor(number)) {
    return std::nullopt;
  }
  auto digits = static_cast<int64_t>(number);
  while (digits < 1e13) {
    digits *= 100;
  }
  if (digits < 1900'00'00e6 || digits >= 2200'00'00e6) {
    return std::nullopt;
  }
  const auto pair = [&](int64_t place) { return static_cast<int>(digits / place % 100); };
  const std::optional<int64_t> day =
      midnight(static_cast<int>(digits / 10'000'000'000), pair(100'000'000), pair(1'000'000));
  if (!day || pair(10'000) > 23 || pair(100) > 59 || pair(1) > 59) {
    return std::nullopt;
  }
  return Moment{(*day + 3600 * pair(10'000) + 60 * pair(100) + pair(1)) * kMicroseconds};
}

/// Zero is left out, since files put it where they have no time.
template <typename Visit>
void for_each_number(std::span<const Stamp> stamps, const Visit& visit) {
  for (const Stamp& stamp : stamps) {
    if (const Ticks* number = std::get_if<Ticks>(&stamp); number != nullptr && *number != 0) {
      visit(*number);
    }
  }
}

/// The unit in which the number is a date before 2286, or the last day of 9999, which means never.
Notation unix_notation(Ticks number) {
  const Ticks size = std::abs(number);
  const bool is_never = number >= kYear10000 - 2 * kDaySeconds && number < kYear10000;
  return size < 1e5                   ? Notation::kNone
         : size < kLatest || is_never ? Notation::kUnixSeconds
         : size < kLatest * 1e3L      ? Notation::kUnixMilliseconds
         : size < kLatest * 1e6L      ? Notation::kUnixMicroseconds
                                      : Notation::kUnixNanoseconds;
}

}  // namespace

Notation likely_notation(Ticks number) {
  // With ten or twelve digits, it could as well be a Unix time.
  if ((number < kEarliest || number >= 1e13) && moment_of_digits(number)) {
    return Notation::kDigits;
  }
  if (number < kEarliest) {
    return number >= 1e4 && number < 1e5 ? Notation::kDays : Notation::kNone;
  }
  const Notation unit = unix_notation(number);
  const Ticks ticks = ticks_in_a_second(unit);
  return number >= kEarliest * ticks && number < kYear10000 * ticks &&
                 (number < kLatest * ticks || unit == Notation::kUnixSeconds)
             ? unit
             : Notation::kNone;
}

NumberDates::NumberDates(std::span<const Stamp> stamps, Notation trained) {
  std::array<int64_t, 7> votes = {};
  int64_t numbers = 0, likely = 0;
  for_each_number(stamps, [&](Ticks number) {
    const Notation own = likely_notation(number);
    const bool is_digits = own != trained && is_unix(own) && moment_of_digits(number);
    ++votes[static_cast<size_t>(is_digits                ? Notation::kDigits
                                : own != Notation::kNone ? own
                                                         : unix_notation(number))];
    ++numbers;
    likely += own != Notation::kNone ? 1 : 0;
  });
  usual_ = numbers == 0 || (likely == 0 && trained != Notation::kNone)
               ? trained
               : static_cast<Notation>(votes.rend() -
                                       std::max_element(votes.rbegin(), votes.rend()) - 1);
  likely_share_ = numbers == 0 ? 1 : static_cast<double>(likely) / static_cast<double>(numbers);
}

Notation NumberDates::notation_of(Ticks number) const {
  const Notation own = likely_notation(number);
  if (own == Notation::kNone || own == usual_) {
    return usual_;
  }
  // Among numbers that are all likely dates, one in a coarser notation is no date of 1970.
  const bool is_own = is_unix(usual_) && own < usual_
                          ? likely_share_ == 1
                          : !moment_of(number, usual_) || usual_ == Notation::kDays;
  return is_own ? own : usual_;
}

std::optional<Moment> moment_of(Ticks number, Notation notation) {
  if (notation == Notation::kNone || notation == Notation::kDigits) {
    return notation == Notation::kNone ? std::nullopt : moment_of_digits(number);
  }
  if (notation == Notation::kDays) {
    number = std::round((number - kSpreadsheetEpoch) * kDaySeconds);
    notation = Notation::kUnixSeconds;
  }
  const Ticks ticks = ticks_in_a_second(notation);
  if (!(std::abs(number) < kYear10000 * ticks)) {
    return std::nullopt;
  }
  // Other programs cut nanoseconds off. A fraction is inexact, and so is rounded.
  const Ticks microseconds = notation == Notation::kUnixNanoseconds
                                 ? std::floor(number / 1000)
                                 : number * (kMicroseconds / ticks);
  return Moment{std::llround(microseconds)};
}

std::optional<Moment> moment_in_format_1(Ticks number) {
  if (number < 1e8 && (number < 1e5 || moment_of_digits(number)) && number > -1e5) {
    return moment_of(number, likely_notation(number));
  }
  while (std::abs(number) > 1e11) {
    number /= 1000;
  }
  return moment_of(number, Notation::kUnixSeconds);
}

Clock Clock::like(std::span<const Stamp> stamps) {
  const NumberDates numbers(stamps, Notation::kNone);
  Clock clock{.notation = numbers.usual()};
  // Counts have five digits too, so a spreadsheet's days must be those of 1982 to 2050.
  bool are_recent_days = true;
  for_each_number(stamps, [&](Ticks number) {
    are_recent_days = are_recent_days && number >= 30'000 && number < 55'000;
    clock.largest = std::max(clock.largest, static_cast<double>(std::abs(number)));
  });
  const bool has_dates = std::ranges::any_of(
      stamps, [](const Stamp& stamp) { return std::holds_alternative<Moment>(stamp); });
  const bool like_dates = clock.notation == Notation::kDays
                              ? are_recent_days
                              : clock.notation != Notation::kNone && numbers.likely_share() >= 0.9;
  clock.kind = has_dates || like_dates ? Kind::kDates : Kind::kCounts;
  return clock;
}

void ClockReader::look_at(std::span<const Stamp> stamps, const Clock& clock) {
  clock_ = clock;
  numbers_.emplace(stamps, clock.notation);
}

std::optional<double> ClockReader::read(const Stamp& stamp) {
  const Ticks* number = std::get_if<Ticks>(&stamp);
  if (clock_.kind == Clock::Kind::kCounts) {
    const bool is_finer_unit = number != nullptr && clock_.largest >= kEarliest &&
                               *number > 100 * clock_.largest && is_unix(likely_notation(*number));
    return number == nullptr || is_finer_unit ? std::nullopt : std::optional<double>(*number);
  }
  const std::optional<Moment> date = number != nullptr ? date_of(*number) : std::get<Moment>(stamp);
  return date ? std::optional(seconds_of(*date)) : std::nullopt;
}

std::optional<Moment> ClockReader::date_of(Ticks number) {
  if (number == 0) {
    return moment_of(0, clock_.notation).value_or(Moment{});
  }
  const Notation notation = numbers_->notation_of(number);
  has_unlikely_ |= likely_notation(number) == Notation::kNone;
  has_other_notation_ |= notation != clock_.notation;
  return has_unlikely_ && has_other_notation_ && clock_.notation != Notation::kNone
             ? std::nullopt
             : moment_of(number, notation);
}

}  // namespace sparseloom::training
