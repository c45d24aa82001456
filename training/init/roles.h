// What each column is, judged from its name, its values, and how they go with the label.
#pragma once

#include "training/data/schema.h"
#include "training/init/profile.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {

struct LabelRole {
  Task task = Task::kBinary;
  int64_t classes = 0;
  /// The label in each sampled row: a number, or a class's index; NaN if missing.
  std::vector<double> sample;
};

struct ColumnRole {
  enum Kind { kLeftOut, kId, kBag, kDate, kNumber, kVector };

  Kind kind = kLeftOut;
  std::string reason;     ///< why it is left out
  std::string doubt;      ///< what the user must settle before it is used
  std::string separator;  ///< of a bag; empty for lists
  std::string weights;    ///< of a bag: the column that has them
  bool brackets = false;
  bool heavy_tailed = false;
  int64_t length = 0;     ///< of a vector
  bool is_large = false;  ///< whether its elements need to be standardised
};

/// Calls visit() on each element of a bag's value.
template <typename Visit>
void for_each_element(std::string_view value, const ColumnRole& role, const Visit& visit) {
  role.brackets
      ? for_each_bracketed(value, role.separator, visit)
      : for_each_part(value, role.separator.empty() ? "|" : std::string_view(role.separator),
                      visit);
}

bool is_named_as_ids(std::string_view name);
bool is_named_as_time(std::string_view name);

/// Each distinct value as a number, or NaN.
std::vector<double> numbers_of(const ColumnProfile& column);

using KeyedLabels = std::vector<std::pair<double, double>>;

/// Pairs of the column's key and the label, from the sample, in order of the key. `keys` has one
/// for each distinct value; without them, the key is the value's index.
KeyedLabels by_key(const ColumnProfile& column, const std::vector<double>& keys,
                   const LabelRole& label);

/// Numbers that are `grades` are never classes.
LabelRole label_role(const ColumnProfile& column, bool grades);
ColumnRole column_role(const ColumnProfile& column, const LabelRole& label, int64_t rows);

}  // namespace sparseloom::training
