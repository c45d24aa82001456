// Most delimited files have no quotes and no odd rows. Their fields can be found and sorted into
// columns several times faster than by a parser that expects anything.
#pragma once

#include "training/data/files/csv_layout.h"

namespace sparseloom::training {

/// Cuts whole lines at every separator, and gives the wanted `columns`; the lines are
/// numbered from `first_line`. Gives nothing if a line has too few or too many fields, or if it
/// might be blank or repeat the header.
std::optional<Block> split_plain_rows(std::string_view lines, int64_t first_line,
                                      const CsvLayout& layout,
                                      const std::vector<FileReader::Wanted>& columns);

}  // namespace sparseloom::training
