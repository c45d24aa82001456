#include "training/data/init/strays.h"

#include <algorithm>

#include "training/data/init/roles.h"
#include "training/data/values/quantities.h"

namespace sparseloom::training {
namespace {

constexpr size_t kMostStrays = 5;
/// A label or a column of few values may well have a class in words, unless that is this rare.
constexpr int64_t kRowsPerStray = 100;
constexpr int32_t kMostClasses = 20;

/// The values that are no `quantity`, if the column is plainly made of those.
std::vector<int32_t> strays_among(const ColumnProfile& column, Quantity quantity, bool is_label) {
  std::vector<int32_t> strays;
  int64_t rows = 0;
  for (int32_t i = 0; i < column.values.size() && strays.size() <= kMostStrays; ++i) {
    if (!could_be(quantity, column.values[i])) {
      strays.push_back(i);
      rows += column.counts[i];
    }
  }
  const int64_t others = column.values.size() - std::ssize(strays);
  const bool has_many_others = others > (is_label ? kMostClasses : 9 * std::ssize(strays));
  const bool are_rare = others >= 2 && rows * kRowsPerStray <= column.counted;
  return strays.size() <= kMostStrays && (has_many_others || are_rare) ? strays
                                                                       : std::vector<int32_t>();
}

}  // namespace

std::vector<std::string> find_strays(const Profile& profile) {
  const ColumnProfile& label = profile.columns.front();
  std::vector<std::string> found;
  for (const ColumnProfile& column : profile.columns) {
    const bool is_label = &column == &label;
    if (column.is_list || (!is_label && is_named_as_ids(column.name))) {
      continue;
    }
    const bool has_numbers =
        column.share([](auto text) { return could_be(Quantity::kNumber, text); }) > 0;
    const Quantity quantity = has_numbers || is_label ? Quantity::kNumber : Quantity::kDate;
    for (const int32_t index : strays_among(column, quantity, is_label)) {
      const std::string_view value = column.values[index];
      // The spellings of no value hold for every column, and must not take a class away.
      if (is_label || label.values.find(value) == Vocabulary::kUnknown) {
        note(concat(column.describe(index), " is not ",
                    quantity == Quantity::kNumber ? "a number" : "a date",
                    " like the others, so data.missing lists it"));
        if (std::ranges::count(found, value) == 0) {
          found.emplace_back(value);
        }
      }
    }
  }
  return found;
}

void warn_of_lone_labels(const ColumnProfile& label) {
  if (label.values.size() > kMostClasses || label.counted < 25 * int64_t{label.values.size()}) {
    return;
  }
  for (int32_t i = 0; i < label.values.size(); ++i) {
    if (label.counts[i] == 1) {
      note(concat("warning: ", label.describe(i), " is the label of no other row; if it is a ",
                  "mistake or a total, correct the file and run init again"));
    }
  }
}

}  // namespace sparseloom::training
