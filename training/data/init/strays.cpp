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

bool is_date(std::string_view text) { return !is_number(text) && could_be(Quantity::kDate, text); }

/// The values that do not fit, if the column is plainly made of those that do.
std::vector<int32_t> strays_among(const ColumnProfile& column, bool (*fits)(std::string_view),
                                  bool is_label) {
  std::vector<int32_t> strays;
  int64_t rows = 0;
  for (int32_t i = 0; i < column.values.size() && strays.size() <= kMostStrays; ++i) {
    if (!fits(column.values[i])) {
      strays.push_back(i);
      rows += column.counts[i];
    }
  }
  const int64_t others = column.values.size() - std::ssize(strays);
  const bool has_many_others = is_label ? others > kMostClasses && rows * 10 <= column.counted
                                        : others > 9 * std::ssize(strays);
  const bool are_rare = others >= 2 && rows * kRowsPerStray <= column.counted;
  return strays.size() <= kMostStrays && (has_many_others || are_rare) ? strays
                                                                       : std::vector<int32_t>();
}

}  // namespace

Strays find_strays(const Profile& profile) {
  Strays found;
  for (const ColumnProfile& column : profile.columns) {
    const bool is_label = &column == &profile.columns.front();
    if (column.is_list || (!is_label && is_named_as_ids(column.name))) {
      continue;
    }
    const bool has_dates = !is_label && column.share(is_date) > column.share(is_number);
    for (const int32_t index : strays_among(column, has_dates ? is_date : is_number, is_label)) {
      note(concat(column.describe(index), " is not like the column's other values, so ",
                  "data.missing_in lists it"));
      found[column.name].emplace_back(column.values[index]);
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
