// The spellings of a cell's text.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sparseloom::training {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_bracketed(std::string_view text) {
  return text.starts_with('[') && text.ends_with(']');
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
std::string_view without_zero_fraction(std::string_view text);

/// 1, true, yes and the like; 0, false, no and the like; otherwise nothing.
std::optional<bool> parse_yes_no(std::string_view text);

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

/// Calls visit() on each element of `['a', 'b']`, empty ones included.
template <typename Visit>
void for_each_bracketed(std::string_view text, std::string_view separator, const Visit& visit) {
  for (std::string_view list = text.substr(1, text.size() - 2); !list.empty();) {
    visit(take_element(list, separator));
  }
}

/// The spellings of a missing value. An empty cell is always one.
class MissingValues {
 public:
  MissingValues();  ///< the usual ones
  explicit MissingValues(std::vector<std::string> spellings);

  bool contains(std::string_view cell) const {
    return cell.empty() || (first_bytes_[static_cast<unsigned char>(cell[0])] && is_listed(cell));
  }

  /// A cell as an id: "" if missing, and one spelling of true and of false, since formats differ.
  std::string_view id(std::string_view cell) const {
    if (contains(cell)) {
      return "";
    }
    if (cell == "True" || cell == "TRUE") {
      return "true";
    }
    return cell == "False" || cell == "FALSE" ? "false" : cell;
  }
  /// The same for many cells. Gives the cells themselves if none changes, and else fills `storage`.
  std::span<const std::string_view> ids(std::span<const std::string_view> cells,
                                        std::vector<std::string_view>& storage) const;

 private:
  bool is_listed(std::string_view cell) const;

  std::vector<std::string> spellings_;
  std::array<bool, 256> first_bytes_{};  // of the spellings
};

}  // namespace sparseloom::training
