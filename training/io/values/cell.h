// One value of a data file, in the type that the file gave it.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>

namespace sparseloom::training {

/// A point in time, and how far ahead of UTC the clock was that showed it.
struct Moment {
  int64_t microseconds = 0;  ///< since 1970, in UTC
  int32_t offset_seconds = 0;

  friend bool operator==(const Moment&, const Moment&) = default;
};

/// Text and lists are views of memory that the cell's block keeps alive.
class Cell {
 public:
  enum class Type : uint32_t { kText, kInteger, kReal, kBoolean, kDate, kTime, kList };

  /// No value, which is the same as empty text.
  Cell() = default;
  explicit Cell(std::string_view text)
      : text_(text.data()), size_(static_cast<int32_t>(text.size())) {}

  static Cell of_integer(int64_t value) { return {Type::kInteger, value}; }
  static Cell of_boolean(bool value) { return {Type::kBoolean, value}; }
  static Cell of_date(Moment midnight) { return {Type::kDate, midnight.microseconds}; }
  static Cell of_time(Moment at) { return {Type::kTime, at.microseconds, at.offset_seconds}; }
  /// NaN is no value. A decimal's fraction is spelled with its `places`.
  static Cell of_real(double value, int32_t places = 0) {
    Cell cell;
    if (!std::isnan(value)) {
      cell.type_ = Type::kReal;
      cell.real_ = value;
      cell.size_ = places;
    }
    return cell;
  }
  static Cell of_list(std::span<const Cell> elements) {
    Cell cell(Type::kList, 0, static_cast<int32_t>(elements.size()));
    cell.elements_ = elements.data();
    return cell;
  }

  Type type() const { return type_; }
  bool is_text() const { return type_ == Type::kText; }
  bool is_list() const { return type_ == Type::kList; }
  bool is_moment() const { return type_ == Type::kDate || type_ == Type::kTime; }
  bool empty() const { return is_text() && size_ == 0; }

  std::string_view text() const { return {text_, static_cast<size_t>(size_)}; }
  int64_t integer() const { return integer_; }  ///< also of a boolean
  double real() const { return real_; }
  Moment moment() const { return {integer_, size_}; }
  std::span<const Cell> elements() const { return {elements_, static_cast<size_t>(size_)}; }

  /// As a CSV would hold it: a whole number as its digits, and a list with `|` between elements.
  std::string spelled() const;

 private:
  Cell(Type type, int64_t integer, int32_t size = 0)
      : integer_(integer), size_(size), type_(type) {}

  union {
    const char* text_ = "";
    int64_t integer_;
    double real_;
    const Cell* elements_;
  };
  int32_t size_ = 0;  // or a time's offset, or a decimal's places
  Type type_ = Type::kText;
};

/// Memory for the texts and lists that cells view. It is freed all at once.
class Arena {
 public:
  template <typename T>
  std::span<const T> keep(std::span<const T> values) {
    T* copy = std::pmr::polymorphic_allocator<T>(&memory_).allocate(values.size());
    return {copy, std::uninitialized_copy(values.begin(), values.end(), copy)};
  }
  std::string_view keep(std::string_view text) {
    return {keep<char>(std::span(text)).data(), text.size()};
  }

 private:
  std::pmr::monotonic_buffer_resource memory_;
};

}  // namespace sparseloom::training
