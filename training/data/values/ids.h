// The one spelling of an id, whatever type or form a file gave it.
#pragma once

#include "training/data/values/spelling.h"

namespace sparseloom::training {

/// A whole number is its digits, and a truth value is "true" or "false". A missing id is "". Any
/// other text is itself. The results last as long as this object and the cells.
class Ids {
 public:
  /// `separator` is that of a delimited file.
  Ids(const Spelling& spelling, char separator)
      : spelling_(spelling),
        has_decimal_comma_(separator != 0 && spelling.decimal_comma.value_or(separator == ';')) {}

  std::string_view of(std::string_view text) {
    return text.empty() || !may_change(text) ? text : respell(text);
  }
  std::string_view of(const Cell& cell) { return cell.is_text() ? of(cell.text()) : spell(cell); }
  std::vector<std::string_view> of(std::span<const Cell> cells);

  /// Whether an id from this object, or another that says so, comes through `of` unchanged.
  bool keeps_own_results() const { return !has_decimal_comma_ && spelling_.missing_ids.empty(); }

 private:
  /// Without branches, since ids look random. True for "7.0", "7.00", "1.5e7", "-1e+16" and "True".
  bool may_change(std::string_view text) const {
    const size_t last = text.size() - 1;
    const auto at = [&](size_t i) { return text[i < last ? i : last]; };
    const bool has_zeros = (text[last] == '0') & (at(last - 1) <= '0');
    return has_zeros | (at(1) == '.') | (at(2) == '+') | (at(2) == '-') | (text[0] == '-') |
           (text[0] == 'T') | (text[0] == 'F') | spelling_.missing_ids.may_contain(text[0]);
  }
  std::string_view respell(std::string_view text);
  std::string_view spell(const Cell& cell);

  const Spelling& spelling_;
  bool has_decimal_comma_;
  Arena arena_;
};

}  // namespace sparseloom::training
