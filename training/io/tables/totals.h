// A spreadsheet's row of totals is no example.
#pragma once

#include "training/io/tables/table.h"

namespace sparseloom::training {

/// Whether the first and the last rows of a file, given as text, call for `refuse_totals`.
bool may_hold_totals(std::string_view rows);

/// Reads the columns at `positions`, and throws UserError at a row that sums up the others.
void refuse_totals(FileReader& file, const std::vector<FileReader::Wanted>& positions);

}  // namespace sparseloom::training
