#include "training/init/held_out.h"

#include <algorithm>
#include <set>

#include "training/data/labels.h"
#include "training/data/statistics.h"
#include "training/io/storage/hash.h"
#include "training/io/values/date.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

const std::set<std::string> kIndexNames = {"index", "level0",    "row",
                                           "rowid", "rownumber", "rownum"};

/// Whether the label can be guessed from the next row in order of the key, far better than from any
/// row. If keys are not `ordered`, only an equal one helps.
bool predicts(const KeyedLabels& pairs, bool ordered, Task task) {
  const auto error = [&](double a, double b) {
    return task == Task::kRegression ? (a - b) * (a - b) : static_cast<double>(a != b);
  };
  double informed = 0, blind = 0;
  Random random(0);
  for (size_t i = 1; i < pairs.size(); ++i) {
    const double guess = error(pairs[i].second, pairs[random.below(pairs.size())].second);
    blind += guess;
    const bool is_next = ordered || pairs[i].first == pairs[i - 1].first;
    informed += is_next ? error(pairs[i].second, pairs[i - 1].second) : guess;
  }
  // Two classes cost one error where they meet, however well the keys part them.
  const double unavoidable = task != Task::kRegression && blind >= 10 ? 1 : 0;
  return pairs.size() >= 20 && informed - unavoidable < 0.05 * blind;
}

/// The element of a bag that goes most with the label.
std::string_view most_telling_element(const ColumnProfile& column, const ColumnRole& role,
                                      const LabelRole& label) {
  Moments all;
  std::map<std::string_view, Moments> labels_with;
  for (size_t row = 0; row < column.sample.size(); ++row) {
    all.add(label.sample[row]);
    if (const int32_t value = column.sample[row]; value >= 0) {
      for_each_element(column.values[value], role, [&](std::string_view element) {
        labels_with[element].add(label.sample[row]);
      });
    }
  }
  const auto explained = [&](const auto& entry) {
    const auto count = static_cast<double>(entry.second.count());
    return count * std::pow(entry.second.mean() - all.mean(), 2) /
           std::fmax(all.count() - count, 1);
  };
  return labels_with.empty() ? "" : std::ranges::max_element(labels_with, {}, explained)->first;
}

}  // namespace

bool is_split_column(const ColumnProfile& column) {
  std::array<int64_t, 4> rows = {};
  for (int32_t i = 0; i < column.values.size(); ++i) {
    if (const std::optional<Split> split = parse_split(column.values[i])) {
      rows[static_cast<size_t>(*split)] += column.counts[i];
    }
  }
  const bool has_splits_alone =
      rows[1] + rows[2] > 0 && 10 * (rows[0] + rows[1] + rows[2] + rows[3]) >= 9 * column.counted;
  return rows[0] > 0 && (has_splits_alone || loose_name(column.name) == "split");
}

bool is_split_flag(const ColumnProfile& column) {
  const std::string name = loose_name(column.name);
  return name.starts_with("is") && parse_split(name.substr(2)).value_or(kNoSplit) != kNoSplit &&
         column.share(parse_yes_no) == 1;
}

bool is_row_index(const ColumnProfile& column, const ColumnRole& role, int64_t rows) {
  if (is_stored_index(column.name)) {
    return true;
  }
  if (role.kind == ColumnRole::kDate || column.missing > 0 || column.share(is_integer) < 1) {
    return false;
  }
  const bool is_named = kIndexNames.contains(loose_name(column.name));
  return is_named ? 10 * column.values.size() >= column.counted
                  : rows >= 100 && column.breaks <= ColumnProfile::kMostBreaks;
}

double fitness_as_time(const ColumnProfile& column, const ColumnRole& role, int64_t rows) {
  const std::string name = lower_case(column.name);
  const auto mentions = [&](const char* word) { return name.find(word) != name.npos; };
  const bool is_named = is_named_as_time(column.name);
  const bool counts_time = is_named && column.is_rising && column.values.size() >= 10;
  if ((role.kind != ColumnRole::kDate && !counts_time) || 2 * column.missing > rows ||
      std::ranges::max(column.counts) > 0.4 * static_cast<double>(rows) ||
      std::ranges::any_of(std::array{"birth", "born", "dob", "expir"}, mentions)) {
    return 0;
  }
  // What happens in a row has a time of its own, where a user's or an item's date recurs.
  return (column.missing == 0 ? 4 : 0) + (column.is_rising ? 2 : 0) + (is_named ? 0.25 : 0) +
         static_cast<double>(column.values.size()) / static_cast<double>(column.counted);
}

double years_spanned(const ColumnProfile& column) {
  double earliest = INFINITY, latest = -INFINITY;
  for (int32_t i = 0; i < column.values.size(); ++i) {
    const std::optional<double> number = parse_number(column.values[i], false);
    const std::optional<Moment> date =
        number ? moment_of(*number, likely_notation(*number)) : parse_date(column.values[i], false);
    if (date) {
      earliest = std::min(earliest, seconds_of(*date));
      latest = std::max(latest, seconds_of(*date));
    }
  }
  return std::max(latest - earliest, 0.0) / (365.25 * 86400);
}

bool gives_label_away(const ColumnProfile& column, const ColumnRole& role, const LabelRole& label) {
  const bool ordered = role.kind == ColumnRole::kNumber;
  if (predicts(by_key(column, ordered ? numbers_of(column) : std::vector<double>(), label), ordered,
               label.task)) {
    return true;
  }
  const auto predicts_by = [&](const auto& holds) {
    std::vector<double> keys(column.values.size());
    for (int32_t i = 0; i < column.values.size(); ++i) {
      keys[i] = holds(i) ? 0 : -INFINITY;  // as for a missing value
    }
    return predicts(by_key(column, keys, label), /*ordered=*/false, label.task);
  };
  // The date of a refund gives it away by being there at all, or by not being the placeholder.
  const auto usual = std::ranges::max_element(column.counts) - column.counts.begin();
  if ((column.missing > 0 && predicts_by([](int32_t) { return true; })) ||
      predicts_by([&](int32_t value) { return value != usual; })) {
    return true;
  }
  if (role.kind != ColumnRole::kBag) {
    return false;
  }
  return predicts_by([&, tag = most_telling_element(column, role, label)](int32_t value) {
    bool has_tag = false;
    for_each_element(column.values[value], role, [&](auto element) { has_tag |= element == tag; });
    return has_tag;
  });
}

}  // namespace sparseloom::training
