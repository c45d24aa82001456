#include "training/io/values/words.h"

#include <algorithm>
#include <charconv>

namespace sparseloom::training {

bool is_integer(std::string_view text) {
  text.remove_prefix(text.starts_with('-') ? 1 : 0);
  return !text.empty() && std::ranges::all_of(text, is_digit);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  const auto is_space = [](char c) { return c == ' ' || (c >= '\t' && c <= '\r'); };
  while (!text.empty() && (is_space(text.front()) || text.starts_with(kNoBreakSpace))) {
    text.remove_prefix(is_space(text.front()) ? 1 : kNoBreakSpace.size());
  }
  while (!text.empty() && (is_space(text.back()) || text.ends_with(kNoBreakSpace))) {
    text.remove_suffix(is_space(text.back()) ? 1 : kNoBreakSpace.size());
  }
  return text;
}

std::string_view without_zero_fraction(std::string_view text, char point) {
  const size_t end = text.find_last_not_of('0');
  const bool whole =
      end != std::string_view::npos && text[end] == point && is_integer(text.substr(0, end));
  return whole ? text.substr(0, end) : text;
}

std::string_view take_element(std::string_view& list, std::string_view separator) {
  const auto is_quote = [](char c) { return c == '\'' || c == '"'; };
  size_t end = 0;
  for (char open = 0; end < list.size(); ++end) {
    if (open != 0) {
      open = list[end] == open ? '\0' : open;
      end += list[end] == '\\' && end + 1 < list.size() ? 1 : 0;
    } else if (list.substr(end).starts_with(separator)) {
      break;
    } else if (is_quote(list[end]) && (end == 0 || list[end - 1] == ' ') &&
               list.find(list[end], end + 1) != list.npos) {
      open = list[end];
    }
  }
  const std::string_view element = trim(list.substr(0, end));
  list.remove_prefix(std::min(end + separator.size(), list.size()));
  const bool is_quoted = element.size() > 1 && is_quote(element[0]) && element.back() == element[0];
  return is_quoted ? element.substr(1, element.size() - 2) : element;
}

std::string_view separator_in_brackets(std::string_view text) {
  std::string_view list = text.substr(1, text.size() - 2);
  take_element(list, ",");
  return list.empty() ? " " : ",";
}

std::optional<bool> parse_yes_no(std::string_view text) {
  if (text == "1" || text == "0") {
    return text == "1";
  }
  const std::string word = lower_case(text);
  for (const char* yes : {"true", "yes", "y", "t", "on", "1.0", "1,0", "1.00", "1,00"}) {
    if (word == yes) {
      return true;
    }
  }
  for (const char* no : {"false", "no", "n", "f", "off", "0.0", "0,0", "0.00", "0,00"}) {
    if (word == no) {
      return false;
    }
  }
  return std::nullopt;
}

bool looks_like_formula(std::string_view text) {
  if (text.size() < 2 || std::string_view("=+-@\t\r").find(text[0]) == std::string_view::npos) {
    return false;
  }
  double number = 0;
  const char* end = text.end();
  const bool has_sign = text[0] == '+' || text[0] == '-';
  return !has_sign || std::from_chars(text.begin() + 1, end, number).ptr != end;
}

}  // namespace sparseloom::training
