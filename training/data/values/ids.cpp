#include "training/data/values/ids.h"

#include <algorithm>
#include <charconv>

#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// A whole number as Python and Java may print one: "1e+16", "1.2345678E7" or "0E-18". With neither
/// a point nor a sign, as in "1e16", the text is more likely a code.
std::optional<double> whole_with_exponent(std::string_view text) {
  const std::string_view size = text.substr(text.starts_with('-') ? 1 : 0);
  if (size.size() < 4 || !is_digit(size[0]) ||
      (size[1] != '.' && size[2] != '+' && size[2] != '-') ||
      size.find_first_of("eE") == size.npos) {
    return std::nullopt;
  }
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  const bool is_whole = error == std::errc() && end == text.end() && value == std::floor(value);
  return is_whole ? std::optional(value) : std::nullopt;
}

}  // namespace

std::vector<std::string_view> Ids::of(std::span<const Cell> cells) {
  std::vector<std::string_view> ids(cells.size());
  std::ranges::transform(cells, ids.begin(), [&](const Cell& cell) { return of(cell); });
  return ids;
}

std::string_view Ids::respell(std::string_view text) {
  if (spelling_.missing_ids.contains(text)) {
    return "";
  }
  if (text == "True" || text == "TRUE") {
    return "true";
  }
  if (text == "False" || text == "FALSE") {
    return "false";
  }
  // Beside decimal commas, "1.000" is a thousand.
  if (spelling_.is_format_1 || (has_decimal_comma_ && text.ends_with(".000"))) {
    return text;
  }
  if (const std::optional<double> number = whole_with_exponent(text)) {
    return spell(Cell::of_real(*number));
  }
  const bool has_comma =
      has_decimal_comma_ && text.find('.') == text.npos && !text.ends_with("000");
  const std::string_view digits = without_zero_fraction(text, has_comma ? ',' : '.');
  return digits == "-0" ? "0" : digits;
}

std::string_view Ids::spell(const Cell& cell) {
  return spelling_.missing_ids.contains(cell) ? "" : arena_.keep(cell.spelled());
}

}  // namespace sparseloom::training
