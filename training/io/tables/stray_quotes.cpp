#include "training/io/tables/stray_quotes.h"

#include <algorithm>

#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// In so many lines, so many separators in each are no chance.
constexpr size_t kTellingSize = 4;

/// Whether a line has just the fields of `like`. Unless `by_width`, it also needs a number in one
/// of the places where that has them.
bool fits(std::string_view line, std::span<const std::string_view> like, char separator,
          bool by_width) {
  size_t count = 0;
  bool needs_number = false;
  bool has_number = false;
  for (size_t start = 0; start <= line.size() && count <= like.size(); ++count) {
    const size_t end = std::min(line.find(separator, start), line.size());
    if (!by_width && count < like.size() && is_number(trim(like[count]))) {
      needs_number = true;
      has_number |= is_number(trim(line.substr(start, end - start)));
    }
    start = end + 1;
  }
  return count == like.size() && (has_number || !needs_number);
}

}  // namespace

bool has_swallowed_rows(std::span<const std::string_view> row, size_t column, char separator) {
  const std::string_view value = row[column];
  const bool by_width =
      row.size() >= kTellingSize && std::ranges::count(value, '\n') >= int64_t{kTellingSize};
  int64_t lines = 0;
  int64_t rows = 0;
  for (size_t start = 0; start <= value.size();) {
    const size_t end = std::min(value.find('\n', start), value.size());
    // The first line would end a row, and the last would start one.
    const auto like = start == 0            ? row.subspan(column)
                      : end == value.size() ? row.first(column + 1)
                                            : row;
    lines += end > start || like.size() < row.size() ? 1 : 0;
    rows += fits(value.substr(start, end - start), like, separator, by_width) ? 1 : 0;
    start = end + 1;
  }
  return lines > 1 && 2 * rows > lines;
}

}  // namespace sparseloom::training
