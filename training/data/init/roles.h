// What each column is, judged from its name, its values, and how they go with the label.
#pragma once

#include "training/data/init/profile.h"
#include "training/data/schema.h"

namespace sparseloom::training {

struct LabelRole {
  Task task = Task::kBinary;
  int64_t classes = 0;
  /// The label in each sampled row: a number, or a class's index; NaN if missing.
  std::vector<double> sample;
};

struct ColumnRole {
  enum Kind { kLeftOut, kSplit, kId, kBag, kDate, kNumber };

  Kind kind = kLeftOut;
  std::string reason;     ///< why it is left out
  std::string separator;  ///< of a bag; empty for lists
  bool brackets = false;
  bool heavy_tailed = false;
};

bool is_number(std::string_view text);

bool is_named_as_ids(std::string_view name);

LabelRole label_role(const ColumnProfile& column);
ColumnRole column_role(const ColumnProfile& column, const LabelRole& label, int64_t rows);

/// Whether the column alone predicts the label almost perfectly.
bool gives_label_away(const ColumnProfile& column, const ColumnRole& role, const LabelRole& label);

}  // namespace sparseloom::training
