#include "training/io/values/format.h"

#include <iomanip>
#include <sstream>

namespace sparseloom::training {

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) {
    digits.insert(digits.begin() + at, ',');
  }
  return digits;
}

std::string format_duration(double seconds) {
  if (seconds < 100) {
    return format_fixed(seconds, seconds < 10 ? 1 : 0) + " s";
  }
  return seconds < 6000 ? format_fixed(seconds / 60, 0) + " min"
                        : format_fixed(seconds / 3600, 1) + " h";
}

std::string format_fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

}  // namespace sparseloom::training
