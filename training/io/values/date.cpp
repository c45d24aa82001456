#include "training/io/values/date.h"

#include <array>
#include <chrono>
#include <cstdio>
#include <tuple>

#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

namespace chrono = std::chrono;

constexpr int64_t kDay = 86400;
constexpr size_t kMaxDateBytes = 64;
constexpr std::array<std::string_view, 12> kMonths = {
    "january", "february", "march",     "april",   "may",      "june",
    "july",    "august",   "september", "october", "november", "december"};
constexpr std::array<std::string_view, 7> kWeekdays = {
    "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"};

/// Reads lower-case text from left to right. A method that finds nothing takes nothing.
class Scanner {
 public:
  struct Number {
    int value = 0;
    int digits = 0;
  };

  explicit Scanner(std::string_view text) : rest_(text) {}

  bool done() const { return rest_.empty(); }

  bool take(std::string_view word) {
    const bool found = rest_.starts_with(word);
    rest_.remove_prefix(found ? word.size() : 0);
    return found;
  }

  void skip(std::string_view characters) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(characters), rest_.size()));
  }

  Number number(int max_digits) {
    Number number;
    for (; number.digits < max_digits && !done() && is_digit(rest_[0]); rest_.remove_prefix(1)) {
      number = {10 * number.value + (rest_[0] - '0'), number.digits + 1};
    }
    return number;
  }

  /// The position, from 1, of the name of which three or more letters come next; or 0.
  template <size_t Count>
  int name(const std::array<std::string_view, Count>& names) {
    const auto word = rest_.substr(0, rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
    for (size_t i = 0; i < Count && word.size() >= 3; ++i) {
      if (names[i].starts_with(word)) {
        take(word);
        return static_cast<int>(i) + 1;
      }
    }
    return 0;
  }

 private:
  std::string_view rest_;
};

std::optional<int64_t> scan_day(Scanner& scanner, bool day_first) {
  scanner.name(kWeekdays);
  scanner.skip(", ");
  std::vector<Scanner::Number> numbers;
  int named_month = 0;
  for (int field = 0; field < 3; ++field) {
    if (field > 0) {
      day_first |= scanner.take(".");  // Dots are not used with the month first.
      scanner.skip("-/, ");
    }
    if (const int month = named_month == 0 ? scanner.name(kMonths) : 0) {
      named_month = month;
    } else if (numbers.emplace_back(scanner.number(4)).digits == 0) {
      return std::nullopt;
    } else {
      std::ignore =
          scanner.take("st") || scanner.take("nd") || scanner.take("rd") || scanner.take("th");
    }
  }
  if (numbers[0].digits == 4) {
    return midnight(numbers[0].value, named_month > 0 ? named_month : numbers[1].value,
                    numbers.back().value);
  }
  auto [year, year_digits] = numbers.back();
  if (year_digits == 2) {
    year += year < 69 ? 2000 : 1900;
  } else if (year_digits != 4) {
    return std::nullopt;
  }
  if (named_month > 0) {
    return midnight(year, named_month, numbers[0].value);
  }
  return midnight(year, numbers[day_first ? 1 : 0].value, numbers[day_first ? 0 : 1].value);
}

/// In microseconds.
std::optional<int64_t> scan_clock(Scanner& scanner) {
  auto [hour, hour_digits] = scanner.number(2);
  const Scanner::Number minute = scanner.take(":") ? scanner.number(2) : Scanner::Number{};
  const int second = scanner.take(":") ? scanner.number(2).value : 0;
  int64_t nanoseconds = 0;
  if (scanner.take(".") || scanner.take(",")) {
    const Scanner::Number fraction = scanner.number(9);
    nanoseconds = fraction.value;
    for (int digits = fraction.digits; digits < 9; ++digits) {
      nanoseconds *= 10;
    }
  }
  scanner.skip(" \u202F");
  if (const bool afternoon = scanner.take("pm"); afternoon || scanner.take("am")) {
    hour = hour > 12 ? hour : hour % 12 + (afternoon ? 12 : 0);
  }
  if (hour_digits == 0 || minute.digits != 2 || hour > 24 || minute.value > 59 || second >= 61) {
    return std::nullopt;
  }
  return (3600 * hour + 60 * minute.value + second) * kMicroseconds + nanoseconds / 1000;
}

int32_t scan_utc_offset(Scanner& scanner) {
  scanner.skip(" ");
  // Only the names that stand for one zone.
  constexpr std::array<std::pair<std::string_view, int>, 9> kZones = {{{"est", -5},
                                                                       {"edt", -4},
                                                                       {"mst", -7},
                                                                       {"mdt", -6},
                                                                       {"pst", -8},
                                                                       {"pdt", -7},
                                                                       {"cest", 2},
                                                                       {"cet", 1},
                                                                       {"jst", 9}}};
  for (const auto& [name, hours] : kZones) {
    if (scanner.take(name)) {
      return 3600 * hours;
    }
  }
  std::ignore = scanner.take("z") || scanner.take("utc") || scanner.take("gmt");
  const int sign = scanner.take("+") ? 1 : scanner.take("-") ? -1 : 0;
  if (sign == 0) {
    return 0;
  }
  const int hours = scanner.number(2).value;
  scanner.take(":");
  return sign * (3600 * hours + 60 * scanner.number(2).value);
}

}  // namespace

std::optional<int64_t> midnight(int year, int month, int day) {
  if (year > 9999 || month > 12 || day > 31) {
    return std::nullopt;
  }
  const chrono::year_month_day date = chrono::year(year) / month / day;
  if (!date.ok()) {
    return std::nullopt;
  }
  return kDay * chrono::sys_days(date).time_since_epoch().count();
}

std::optional<Moment> parse_date(std::string_view text, bool day_first) {
  if (text.size() > kMaxDateBytes) {
    return std::nullopt;
  }
  const bool is_month = text.size() == 7 && text[4] == '-' && is_integer(text.substr(5));
  const std::string lower = is_month ? std::string(text) + "-01" : lower_case(text);
  Scanner scanner(lower);
  const std::optional<int64_t> day = scan_day(scanner, day_first);
  if (!day || scanner.done()) {
    return day ? std::optional(Moment{*day * kMicroseconds}) : std::nullopt;
  }
  scanner.skip("t,: ");
  const std::optional<int64_t> clock = scan_clock(scanner);
  const int32_t offset = scan_utc_offset(scanner);
  if (!clock || !scanner.done()) {
    return std::nullopt;
  }
  return Moment{(*day - offset) * kMicroseconds + *clock, offset};
}

std::string write_date(Moment moment, bool with_clock) {
  const int64_t in_utc = floor_divide(moment.microseconds, kMicroseconds);
  const int64_t seconds = in_utc + moment.offset_seconds;
  std::string text;
  const auto print = [&](const char* format, auto... numbers) {
    std::array<char, 40> part{};
    std::snprintf(part.data(), part.size(), format, static_cast<int>(numbers)...);
    text += part.data();
  };
  print("%04d-%02d-%02d", date_part(seconds, "year"), date_part(seconds, "month"),
        date_part(seconds, "day"));
  if (with_clock) {
    const int64_t clock = seconds - floor_divide(seconds, kDay) * kDay;
    print(" %02d:%02d:%02d", clock / 3600, clock / 60 % 60, clock % 60);
  }
  if (const int64_t fraction = moment.microseconds - in_utc * kMicroseconds; fraction > 0) {
    print(".%06d", fraction);
  }
  if (const int32_t size = std::abs(moment.offset_seconds); size > 0) {
    print(moment.offset_seconds < 0 ? "-%02d:%02d" : "+%02d:%02d", size / 3600, size / 60 % 60);
  }
  return text;
}

int date_part(int64_t seconds, std::string_view part) {
  const int64_t days = floor_divide(seconds, kDay);
  if (part == "hour") {
    return static_cast<int>((seconds - days * kDay) / 3600);
  }
  const chrono::sys_days day{chrono::days(days)};
  if (part == "weekday") {
    return static_cast<int>(chrono::weekday(day).iso_encoding());
  }
  const chrono::year_month_day date(day);
  if (part == "year") {
    return static_cast<int>(date.year());
  }
  return static_cast<int>(part == "month" ? static_cast<unsigned>(date.month())
                                          : static_cast<unsigned>(date.day()));
}

}  // namespace sparseloom::training
