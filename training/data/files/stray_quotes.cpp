#include "training/data/files/stray_quotes.h"

#include "training/data/values/quantities.h"
#include "training/data/values/words.h"

namespace sparseloom::training {
namespace {

/// Whether a line has just the fields of `like`, with a number or nothing where that has a number.
bool fits(std::string_view line, std::span<const std::string_view> like, char separator) {
  static const MissingValues missing = MissingValues::usual();
  size_t count = 0;
  bool agrees = true;
  for (size_t start = 0; start <= line.size(); ++count) {
    const size_t end = std::min(line.find(separator, start), line.size());
    const std::string_view field = trim(line.substr(start, end - start));
    if (count < like.size() && could_be(Quantity::kNumber, trim(like[count]))) {
      agrees = agrees && (missing.contains(field) || could_be(Quantity::kNumber, field));
    }
    start = end + 1;
  }
  return agrees && count == like.size();
}

}  // namespace

bool has_swallowed_rows(std::span<const std::string_view> row, size_t column, char separator) {
  const std::string_view value = row[column];
  int64_t lines = 0;
  int64_t rows = 0;
  for (size_t start = 0; start <= value.size();) {
    const size_t end = std::min(value.find('\n', start), value.size());
    // The first line would end a row, and the last would start one.
    const auto like = start == 0            ? row.subspan(column)
                      : end == value.size() ? row.first(column + 1)
                                            : row;
    lines += end > start || like.size() < row.size() ? 1 : 0;
    rows += fits(value.substr(start, end - start), like, separator) ? 1 : 0;
    start = end + 1;
  }
  return lines > 1 && 2 * rows > lines;
}

}  // namespace sparseloom::training
