// The columns that say which rows to hold out, and those that would spoil them.
#pragma once

#include "training/init/roles.h"

namespace sparseloom::training {

/// Whether the column says train, valid or test, perhaps with gaps or slips.
bool is_split_column(const ColumnProfile& column);

/// Whether it is one like "is_test".
bool is_split_flag(const ColumnProfile& column);

/// Whether the column numbers the rows, as they were or are. Rows are often stacked by their label.
bool is_row_index(const ColumnProfile& column, const ColumnRole& role, int64_t rows);

/// How well the column suits as the time of the rows; 0 if not at all.
double fitness_as_time(const ColumnProfile& column, const ColumnRole& role, int64_t rows);

/// From the earliest to the latest of a column of dates.
double years_spanned(const ColumnProfile& column);

/// Whether the column alone predicts the label almost perfectly.
bool gives_label_away(const ColumnProfile& column, const ColumnRole& role, const LabelRole& label);

}  // namespace sparseloom::training
