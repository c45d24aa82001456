#include "training/init/strays.h"

#include <algorithm>

#include "training/data/values/quantities.h"
#include "training/init/roles.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

constexpr size_t kMostStrays = 5;
/// A label or a column of few values may well have a class in words, unless that is this rare.
constexpr int64_t kRowsPerStray = 100;
constexpr int32_t kMostClasses = 20;
constexpr std::string_view kSqlNull = "\\N";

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

/// NA is a class beside other words, and no value beside numbers.
std::vector<int32_t> gaps_among_numbers(const ColumnProfile& label) {
  const MissingValues usual = MissingValues::usual();
  std::vector<int32_t> gaps;
  for (int32_t i = 0; i < label.values.size(); ++i) {
    const std::string_view value = label.values[i];
    if (usual.contains(value)) {
      gaps.push_back(i);
    } else if (value != "true" && value != "false" && !(is_number(value) && has_digits(value))) {
      const int32_t null = label.values.find(kSqlNull);
      return null == Vocabulary::kUnknown ? std::vector<int32_t>() : std::vector{null};
    }
  }
  return label.values.size() - gaps.size() >= 2 ? gaps : std::vector<int32_t>();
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
    std::vector<int32_t> strays = strays_among(column, has_dates ? is_date : is_number, is_label);
    for (const int32_t index : is_label&& strays.empty() ? gaps_among_numbers(column) : strays) {
      note(concat(column.describe(index), " is not like the column's other values, so ",
                  "data.missing_in lists it"));
      found[column.name].emplace_back(column.values[index]);
    }
  }
  return found;
}

void add_null_markers(const ColumnProfile& ids, Strays& strays) {
  const bool are_whole = ids.share(is_integer) == 1;
  for (const std::string& spelling : ids.missing_spellings) {
    if (!spelling.empty() && (are_whole || spelling == kSqlNull)) {
      strays[ids.name].push_back(spelling);
    }
  }
}

void refuse_lone_labels(const ColumnProfile& label, Task task) {
  if (label.values.size() > (task == Task::kRegression ? 3 : kMostClasses) ||
      label.counted < 25 * int64_t{label.values.size()}) {
    return;
  }
  for (int32_t i = 0; i < label.values.size() && task != Task::kBinary; ++i) {
    if (label.counts[i] == 1) {
      throw UserError(label.describe(i), " is the label of no other row; correct it if it is a ",
                      "mistake, or else pass --keep ", quote(label.name));
    }
  }
}

}  // namespace sparseloom::training
