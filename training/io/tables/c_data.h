// Rows that cross Arrow's C data interface.
#pragma once

#include <sparseloom/run.h>

#include "training/io/tables/table.h"
#include "training/io/tables/table_writer.h"

namespace sparseloom::training {

/// Takes the rows over. Messages call them `name`.
Input import_rows(const std::string& name, ArrowRows rows);
void export_rows(std::vector<OutputColumn> columns, ArrowRows to);

}  // namespace sparseloom::training
