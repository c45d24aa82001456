#include "training/data/values/cell.h"

#include <algorithm>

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

std::string_view without_zero_fraction(std::string_view text) {
  const size_t point = text.find_last_not_of('0');
  const bool whole =
      point != std::string_view::npos && text[point] == '.' && is_integer(text.substr(0, point));
  return whole ? text.substr(0, point) : text;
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

MissingValues::MissingValues()
    : MissingValues({"NA",   "N/A", "n/a", "n.a.", "#N/A", "<NA>", "NaN",
                     "nan",  "NAN", "NaT", "NULL", "null", "Null", "(null)",
                     "None", "\\N", "?",   "-",    "--",   "–",    "—"}) {}

MissingValues::MissingValues(std::vector<std::string> spellings)
    : spellings_(std::move(spellings)) {
  for (const std::string& spelling : spellings_) {
    first_bytes_[static_cast<unsigned char>(spelling[0])] = true;
  }
}

std::span<const std::string_view> MissingValues::ids(std::span<const std::string_view> cells,
                                                     std::vector<std::string_view>& storage) const {
  std::array<bool, 256> may_change = first_bytes_;
  may_change['T'] = may_change['F'] = true;
  storage.clear();
  for (size_t i = 0; i < cells.size(); ++i) {
    const std::string_view cell = cells[i];
    if (!cell.empty() && may_change[static_cast<unsigned char>(cell[0])] && id(cell) != cell) {
      if (storage.empty()) {
        storage.assign(cells.begin(), cells.end());
      }
      storage[i] = id(cell);
    }
  }
  return storage.empty() ? cells : storage;
}

bool MissingValues::is_listed(std::string_view cell) const {
  return std::ranges::find(spellings_, cell) != spellings_.end();
}

}  // namespace sparseloom::training
