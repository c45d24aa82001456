// Figures for people to read.
#pragma once

#include <cstdint>
#include <string>

namespace sparseloom::training {

/// As in "1,234,567".
std::string format_count(int64_t count);
/// As in "0.4 s", "12 min" or "3.5 h".
std::string format_duration(double seconds);
std::string format_fixed(double value, int decimals);

}  // namespace sparseloom::training
