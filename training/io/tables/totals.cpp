#include "training/io/tables/totals.h"

#include <algorithm>
#include <array>
#include <utility>

#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

enum class Title { kNone, kSum, kMean };

constexpr std::array<std::string_view, 12> kSumWords = {
    "total", "totals", "subtotal", "totale", "totaal",         "sum",
    "summe", "all",    "overall",  "gesamt", "gesamtergebnis", "grandtotal"};
constexpr std::array<std::string_view, 3> kMeanWords = {"average", "avg", "mean"};
/// A sum of fewer rows may be chance, unless it has a title and ends the file.
constexpr int64_t kFewestRows = 10;
/// Where totals may stand above a count or a mean.
constexpr int64_t kLastRows = 3;

/// Calls visit() on each run of letters, in lower case.
template <typename Visit>
void for_each_word(std::string_view text, const Visit& visit) {
  const std::string lower = lower_case(text);
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  for (size_t start = 0; (start = lower.find_first_of(kLetters, start)) != lower.npos;) {
    const size_t end = std::min(lower.find_first_not_of(kLetters, start), lower.size());
    visit(std::string_view(lower).substr(start, end - start));
    start = end;
  }
}

Title title_of_word(std::string_view word) {
  return std::ranges::count(kSumWords, word) > 0    ? Title::kSum
         : std::ranges::count(kMeanWords, word) > 0 ? Title::kMean
                                                    : Title::kNone;
}

/// "Sum:", "Grand total" and "Paris Total" are titles, and "Mean Girls" is not.
Title title_of(const Cell& cell) {
  int words = 0;
  Title title = Title::kNone;
  bool says_total = false;
  if (cell.is_text() && cell.text().size() <= 40) {
    for_each_word(cell.text(), [&](std::string_view word) {
      ++words;
      title = title_of_word(word);
      says_total |= word == "total";
    });
  }
  return says_total ? Title::kSum : words == 1 ? title : Title::kNone;
}

/// A column's numbers so far, under one reading of commas.
struct Tally {
  double sum = 0;
  double largest = 0;
  int64_t count = 0;
  bool is_whole = true;

  void add(double value) {
    sum += value;
    largest = std::max(largest, std::abs(value));
    is_whole = is_whole && value == std::floor(value);
    ++count;
  }

  /// To the rounding of what a spreadsheet shows.
  bool sums_to(double value) const {
    return count >= 2 && value != 0 &&
           std::abs(value - sum) <= (is_whole ? 0 : 1e-3 * std::abs(sum));
  }
  /// A sum that no further example could be.
  bool is_outgrown_by(double value) const {
    return count >= kFewestRows && sums_to(value) && std::abs(value) > 2 * largest;
  }
  bool averages_to(double value) const {
    return count >= kFewestRows && value != std::floor(value) &&
           std::abs(value - sum / count) <= 0.01 * std::abs(value);
  }
};

}  // namespace

bool may_hold_totals(std::string_view rows) {
  bool has_title = false;
  for_each_word(rows, [&](auto word) { has_title |= title_of_word(word) != Title::kNone; });
  const size_t last = rows.substr(0, rows.size() - 1).rfind('\n') + 1;
  return has_title || rows.find_first_of(",;\t", last) == last;
}

void refuse_totals(FileReader& file, const std::vector<FileReader::Wanted>& positions) {
  std::vector<std::array<Tally, 2>> tallies(positions.size());
  std::array<bool, 3> has_occurred = {};  // A title that examples have too proves nothing.
  std::string fault;
  std::string top;  // The place of a first row that has the title of a sum.
  std::vector<std::optional<double>> on_top(2 * positions.size());
  bool is_first = true;
  int64_t rows_since_fault = 0;
  while (const std::optional<Block> block = file.next(positions)) {
    for (size_t row = 0; row < block->size(); ++row) {
      fault = ++rows_since_fault < kLastRows ? fault : "";
      Title title = Title::kNone;
      for (const CellColumn& column : block->columns) {
        title = std::max(title, title_of(column.cells[row]));
      }
      const bool is_new = !std::exchange(has_occurred[static_cast<size_t>(title)], true);
      const bool is_marked = title == Title::kSum || block->columns[0].cells[row].empty();
      const bool is_on_top = std::exchange(is_first, false) && title == Title::kSum;
      top = is_on_top ? block->source.at(block->lines[row]) : top;
      for (size_t i = 0; i < 2 * positions.size(); ++i) {
        Tally& tally = tallies[i / 2][i % 2];
        const Cell& cell = block->columns[i / 2].cells[row];
        const std::optional<double> value = number_in(cell, /*decimal_comma=*/i % 2 == 1);
        on_top[i] = is_on_top ? value : on_top[i];
        if (!value || is_on_top) {
          continue;
        }
        const bool is_certain = is_marked && tally.is_outgrown_by(*value);
        const bool is_mean = is_new && title == Title::kMean && tally.averages_to(*value);
        if (is_certain || is_mean || (is_new && title == Title::kSum && tally.sums_to(*value))) {
          fault = concat(block->source.at(block->lines[row]), ": is a row of totals, since ",
                         quote(cell.spelled()), " is the ", is_mean ? "mean" : "sum",
                         " of the values above it; delete the row");
          rows_since_fault = 0;
        }
        if (is_certain) {
          throw UserError(fault);
        }
        tally.add(*value);
      }
    }
  }
  for (size_t i = 0; i < on_top.size(); ++i) {
    if (on_top[i] && tallies[i / 2][i % 2].is_outgrown_by(*on_top[i])) {
      throw UserError(top,
                      ": is a row of totals, since it has the sum of a column; delete the row");
    }
  }
  if (!fault.empty()) {
    throw UserError(fault);
  }
}

}  // namespace sparseloom::training
