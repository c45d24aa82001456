// Values that are unlike the rest of their column, such as "#DIV/0!" among prices.
#pragma once

#include "training/data/schema.h"
#include "training/init/profile.h"

namespace sparseloom::training {

using Strays = std::map<std::string, std::vector<std::string>>;

/// The few texts among a column's numbers or dates, which are best read as missing. Each gets a
/// note. The first column is the label.
Strays find_strays(const Profile& profile);

/// In a column of ids, NA is a null among whole numbers, and MySQL's \N among anything.
void add_null_markers(const ColumnProfile& ids, Strays& strays);

/// A label that one row alone has among few others is likely a slip, and would change the task.
void refuse_lone_labels(const ColumnProfile& label, Task task);

}  // namespace sparseloom::training
