// Values that are unlike the rest of their column, such as "#DIV/0!" among prices.
#pragma once

#include "training/data/init/profile.h"

namespace sparseloom::training {

using Strays = decltype(Spelling::missing_in);

/// The few texts among a column's numbers or dates, which are best read as missing. Each gets a
/// note. The first column is the label.
Strays find_strays(const Profile& profile);

/// Warns of a label that one row alone has among few others: a slip, or a row of totals.
void warn_of_lone_labels(const ColumnProfile& label);

}  // namespace sparseloom::training
