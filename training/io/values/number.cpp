#include "training/io/values/number.h"

#include <charconv>
#include <cmath>
#include <initializer_list>
#include <string>

#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

using Marks = std::initializer_list<std::string_view>;

std::optional<double> parse_plain(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the start of a range
  const auto parsed = std::from_chars(text.data(), end, value);
  const bool whole = parsed.ec == std::errc() && parsed.ptr == end;
  return whole && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

bool take_prefix(std::string_view& text, Marks marks) {
  for (const std::string_view mark : marks) {
    if (text.starts_with(mark)) {
      text.remove_prefix(mark.size());
      return true;
    }
  }
  return false;
}

bool take_from_either_end(std::string_view& text, Marks marks) {
  bool taken = take_prefix(text, marks);
  for (const std::string_view mark : marks) {
    if (!taken && text.ends_with(mark)) {
      text.remove_suffix(mark.size());
      taken = true;
    }
  }
  text = trim(text);
  return taken;
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

/// Groups have three digits, or two before the last in India.
std::optional<double> parse_grouped(std::string_view text, bool decimal_comma) {
  std::string plain(take_digits(text));
  const bool may_group = !plain.empty() && plain.size() <= 3 && plain[0] != '0';
  size_t group = 3;
  while (may_group && take_prefix(text, {decimal_comma ? "." : ",", " ", "'", "’", "\u00A0",
                                         "\u202F", "\u2009"})) {
    const std::string_view digits = take_digits(text);
    group = digits.size();
    if (group != 2 && group != 3) {
      return std::nullopt;
    }
    plain += digits;
  }
  if (take_prefix(text, {decimal_comma ? "," : "."})) {
    plain.append(".").append(take_digits(text));
  }
  const bool ends_well = text.empty() || text[0] == 'e' || text[0] == 'E';
  return group == 3 && ends_well ? parse_plain(plain.append(text)) : std::nullopt;
}

}  // namespace

std::optional<double> parse_number(std::string_view text, bool decimal_comma) {
  if (!decimal_comma || text.find('.') == std::string_view::npos) {
    if (const std::optional<double> value = parse_plain(text)) {
      return value;
    }
  }
  if (!text.empty() && !is_digit(text[0])) {
    if (const std::optional<bool> yes = parse_yes_no(text)) {
      return *yes ? 1 : 0;
    }
  }
  bool negative = text.starts_with('(') && text.ends_with(')');
  text = negative ? text.substr(1, text.size() - 2) : text;
  const Marks minus = {"-", "−"};
  negative = negative || take_from_either_end(text, minus);
  take_prefix(text, {"+"});
  take_from_either_end(text, {"$", "€", "£", "¥", "₹"});
  negative = negative || take_prefix(text, minus);
  const bool percent = take_from_either_end(text, {"%"});

  const std::optional<double> value = parse_grouped(text, decimal_comma);
  if (!value) {
    return std::nullopt;
  }
  return (negative ? -*value : *value) / (percent ? 100 : 1);
}

std::optional<double> number_in(const Cell& cell, bool decimal_comma) {
  switch (cell.type()) {
    case Cell::Type::kText:
      return parse_number(cell.text(), decimal_comma);
    case Cell::Type::kInteger:
    case Cell::Type::kBoolean:
      return cell.integer();
    case Cell::Type::kReal:
      return std::isfinite(cell.real()) ? std::optional(cell.real()) : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace sparseloom::training
