#include "training/data/files/totals.h"

#include <algorithm>
#include <array>

#include "training/data/values/quantities.h"
#include "training/data/values/words.h"

namespace sparseloom::training {
namespace {

constexpr std::array<std::string_view, 14> kTitles = {
    "total", "totals",  "subtotal", "totale", "totaal", "sum",    "summe",
    "all",   "overall", "average",  "avg",    "mean",   "gesamt", "gesamtergebnis"};
/// Without a title, a sum of fewer rows may be chance.
constexpr int64_t kFewestUntitledRows = 10;

bool has_title(std::string_view text) {
  const std::string lower = lower_case(text);
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  for (size_t start = 0; (start = lower.find_first_of(kLetters, start)) != lower.npos;) {
    const size_t end = std::min(lower.find_first_not_of(kLetters, start), lower.size());
    if (std::ranges::count(kTitles, std::string_view(lower).substr(start, end - start)) > 0) {
      return true;
    }
    start = end;
  }
  return false;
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

  /// To the rounding of what a spreadsheet shows, and too large to be one more value.
  bool sums_to(double value) const {
    return std::abs(value - sum) <= (is_whole ? 0 : 1e-3 * std::abs(sum)) &&
           std::abs(value) > (count < kFewestUntitledRows ? 1 : 2) * largest;
  }

  /// A fraction among whole numbers, since any other value may be near the mean by chance.
  bool averages_to(double value) const {
    return is_whole && value != std::floor(value) && std::abs(value - sum / count) <= 0.05;
  }
};

}  // namespace

bool may_hold_totals(std::string_view last_rows) {
  const size_t last = last_rows.substr(0, last_rows.size() - 1).rfind('\n') + 1;
  return has_title(last_rows) || last_rows.find_first_of(",;\t", last) == last;
}

void refuse_totals(FileReader& file, const std::vector<FileReader::Wanted>& positions) {
  std::vector<std::array<Tally, 2>> tallies(positions.size());
  while (const std::optional<Block> block = file.next(positions)) {
    for (size_t row = 0; row < block->size(); ++row) {
      const auto is_titled = [&] {
        return std::ranges::any_of(block->columns, [&](const CellColumn& column) {
          const Cell& cell = column.cells[row];
          return cell.is_text() && cell.text().size() <= 32 && has_title(cell.text());
        });
      };
      for (size_t column = 0; column < positions.size(); ++column) {
        for (const bool decimal_comma : {false, true}) {
          Tally& tally = tallies[column][decimal_comma];
          const auto value = number_in(block->columns[column].cells[row], decimal_comma);
          if (!value) {
            continue;
          }
          const bool is_sum = tally.count >= 2 && tally.sums_to(*value);
          const bool is_blank_row_of_sums =
              is_sum && tally.count >= kFewestUntitledRows && block->columns[0].cells[row].empty();
          if (is_blank_row_of_sums || ((is_sum || tally.averages_to(*value)) && is_titled())) {
            throw UserError(block->source.at(block->lines[row]), ": is a row of totals, since ",
                            quote(block->columns[column].cells[row].spelled()), " is the ",
                            is_sum ? "sum" : "mean", " of the values above it; delete the row");
          }
          tally.add(*value);
        }
      }
    }
  }
}

}  // namespace sparseloom::training
