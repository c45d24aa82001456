#pragma once

#include <array>
#include <iomanip>
#include <sstream>
#include <string>

namespace sparseloom {

/// As in "0.2 kB" or "25.6 MB".
inline std::string format_bytes(double bytes) {
  constexpr std::array kUnits{"kB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (bytes /= 1000; bytes >= 1000 && unit + 1 < kUnits.size(); ++unit) {
    bytes /= 1000;
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << bytes << ' ' << kUnits[unit];
  return text.str();
}

}  // namespace sparseloom
