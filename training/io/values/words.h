// Small questions about a cell's text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sparseloom::training {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_bracketed(std::string_view text) {
  return (text.starts_with('[') && text.ends_with(']')) ||
         (text.starts_with('{') && text.ends_with('}'));
}
inline bool has_digits(std::string_view text) {
  return text.find_first_of("0123456789") != text.npos;
}
bool is_integer(std::string_view text);
std::string lower_case(std::string_view text);

/// Removes white space, no-break spaces included, from both ends.
std::string_view trim(std::string_view text);

/// trim() for a delimited file, where quotes that follow a space are still around the value.
inline std::string_view trim_field(std::string_view text) {
  const auto is_visible = [](unsigned char c) { return c > ' ' && c < 0x80; };
  if (text.empty() || (is_visible(text.front()) && is_visible(text.back()))) {
    return text;
  }
  const std::string_view trimmed = trim(text);
  const bool quoted =
      text[0] == ' ' && trimmed.size() > 1 && trimmed.front() == '"' && trimmed.back() == '"';
  return quoted ? trimmed.substr(1, trimmed.size() - 2) : trimmed;
}

/// "7" for "7.0"; any other text as it is.
std::string_view without_zero_fraction(std::string_view text, char point = '.');

/// 1, true, yes and the like; 0, false, no and the like; otherwise nothing.
std::optional<bool> parse_yes_no(std::string_view text);

/// Whether a spreadsheet would run the text as a formula. Our CSV and TSV put a `'` before it.
bool looks_like_formula(std::string_view text);

/// Calls visit() on each trimmed part, empty ones included.
template <typename Visit>
void for_each_part(std::string_view text, std::string_view separator, const Visit& visit) {
  while (true) {
    const size_t end = separator.size() == 1 ? text.find(separator[0]) : text.find(separator);
    visit(trim(text.substr(0, end)));
    if (end == std::string_view::npos) {
      return;
    }
    text.remove_prefix(end + separator.size());
  }
}

/// Takes the first element off the inside of a list as Python prints one, and gives it without its
/// quotes. A separator between quotes is text.
std::string_view take_element(std::string_view& list, std::string_view separator);

/// Python and SQL put commas between a list's elements, and NumPy spaces.
std::string_view separator_in_brackets(std::string_view text);

/// Calls visit() on each element of `['a', 'b']` or `{a,b}`, empty ones included.
template <typename Visit>
void for_each_bracketed(std::string_view text, std::string_view separator, const Visit& visit) {
  for (std::string_view list = text.substr(1, text.size() - 2); !list.empty();) {
    visit(take_element(list, separator));
  }
}

}  // namespace sparseloom::training
