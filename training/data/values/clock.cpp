#include "training/data/values/clock.h"

#include <algorithm>
#include <array>

#include "training/data/values/date.h"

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
  const bool has_clock = number >= 1900'00'00e6 && number < 2200'00'00e6;
  if (!has_clock && (number < 1900'00'00 || number >= 2200'00'00)) {
    return std::nullopt;
  }
  const int64_t digits = static_cast<int64_t>(number) * (has_clock ? 1 : 1'000'000);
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

}  // namespace

Notation unix_notation(Ticks number) {
  const Ticks size = std::abs(number);
  return size < 1e5              ? Notation::kNone
         : size < kLatest        ? Notation::kUnixSeconds
         : size < kLatest * 1e3L ? Notation::kUnixMilliseconds
         : size < kLatest * 1e6L ? Notation::kUnixMicroseconds
                                 : Notation::kUnixNanoseconds;
}

Notation likely_notation(Ticks number) {
  if (moment_of_digits(number)) {
    return Notation::kDigits;
  }
  if (number < kEarliest) {
    return number >= 1e4 && number < 1e5 ? Notation::kDays : Notation::kNone;
  }
  const Notation unit = unix_notation(number);
  const Ticks ticks = ticks_in_a_second(unit);
  return number >= kEarliest * ticks && number < kLatest * ticks ? unit : Notation::kNone;
}

Notation shared_notation(std::span<const Stamp> stamps) {
  Ticks largest = 0;
  bool all_are_likely = true;
  for_each_number(stamps, [&](Ticks number) {
    largest = std::max(largest, std::abs(number));
    all_are_likely = all_are_likely && likely_notation(number) != Notation::kNone;
  });
  const Notation unit = unix_notation(largest);
  const bool is_fine = unit > Notation::kUnixSeconds && !moment_of_digits(largest);
  return !all_are_likely && is_fine ? unit : Notation::kNone;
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
  Clock clock;
  int64_t numbers = 0, likely = 0, unix_times = 0;
  for_each_number(stamps, [&](Ticks number) {
    const Notation notation = likely_notation(number);
    ++numbers;
    likely += notation != Notation::kNone ? 1 : 0;
    unix_times += is_unix(notation) ? 1 : 0;
    clock.notation = is_unix(clock.notation) ? clock.notation : notation;
    clock.largest = std::max(clock.largest, static_cast<double>(std::abs(number)));
  });
  const bool has_dates = std::ranges::any_of(
      stamps, [](const Stamp& stamp) { return std::holds_alternative<Moment>(stamp); });
  const bool like_dates = numbers > 0 && (likely == numbers || 10 * unix_times >= 9 * numbers);
  clock.kind = has_dates || like_dates ? Kind::kDates : Kind::kCounts;
  return clock;
}

void ClockReader::look_at(std::span<const Stamp> stamps, const Clock& clock) {
  clock_ = clock;
  all_are_likely_ = true;
  for_each_number(stamps, [&](Ticks number) {
    all_are_likely_ = all_are_likely_ && likely_notation(number) != Notation::kNone;
  });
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
  const Notation own = likely_notation(number);
  if (own == Notation::kNone || (!is_unix(own) && !all_are_likely_)) {
    has_unlikely_ |= number != 0;
    const std::optional<Moment> date = moment_of(number, clock_.notation);
    return number == 0 ? date.value_or(Moment{}) : has_other_notation_ ? std::nullopt : date;
  }
  has_other_notation_ |= own != clock_.notation;
  return has_unlikely_ && has_other_notation_ ? std::nullopt : moment_of(number, own);
}

}  // namespace sparseloom::training
