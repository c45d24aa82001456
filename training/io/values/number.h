#pragma once

#include <optional>
#include <string_view>

namespace sparseloom::training {

/// A finite number as programs and spreadsheets write it: with thousands separators, a currency
/// sign, a percent sign, or accountants' parentheses. Yes and no are 1 and 0.
std::optional<double> parse_number(std::string_view text, bool decimal_comma);

}  // namespace sparseloom::training
