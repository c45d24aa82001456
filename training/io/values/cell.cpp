#include "training/io/values/cell.h"

#include <array>
#include <charconv>

#include "training/io/values/date.h"

namespace sparseloom::training {
namespace {

/// Larger whole numbers keep their exponent.
constexpr double kMostDigits = 1e40;

template <typename... Arguments>
std::string digits_of(Arguments... number_and_format) {
  std::array<char, 48> text{};
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), number_and_format...).ptr};
}

std::string with_places(double fraction, size_t places) {
  std::string text = digits_of(fraction, std::chars_format::fixed);
  text.resize(text.find('.') + 1 + places, '0');
  return text;
}

}  // namespace

std::string Cell::spelled() const {
  switch (type_) {
    case Type::kText:
      return std::string(text());
    case Type::kInteger:
      return digits_of(integer_);
    case Type::kReal:
      if (real_ != std::floor(real_) || std::abs(real_) >= kMostDigits) {
        return size_ > 0 ? with_places(real_, size_) : digits_of(real_);
      }
      return std::abs(real_) < 0x1p63 ? digits_of(static_cast<int64_t>(real_))
                                      : digits_of(real_, std::chars_format::fixed);
    case Type::kBoolean:
      return integer_ != 0 ? "true" : "false";
    case Type::kDate:
    case Type::kTime:
      return write_date(moment(), /*with_clock=*/type_ == Type::kTime);
    default:
      std::string joined;
      for (const Cell& element : elements()) {
        joined.append(&element == elements_ ? "" : "|").append(element.spelled());
      }
      return joined;
  }
}

}  // namespace sparseloom::training
