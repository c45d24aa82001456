#pragma once

#include <optional>
#include <string_view>

#include "training/io/values/cell.h"

namespace sparseloom::training {

/// A finite number as programs and spreadsheets write it: with thousands separators, a currency
/// sign, a percent sign, or accountants' parentheses. Yes and no are 1 and 0.
std::optional<double> parse_number(std::string_view text, bool decimal_comma);

/// A number of any type, or text that is one.
std::optional<double> number_in(const Cell& cell, bool decimal_comma);

/// With a decimal point or a decimal comma.
inline bool is_number(std::string_view text) {
  return parse_number(text, false) || parse_number(text, true);
}

}  // namespace sparseloom::training
