// Finding the separator and the header of a delimited file.
#pragma once

#include <arrow/csv/options.h>

#include "training/io/tables/table.h"

namespace sparseloom::training {

/// Arrow takes a separator of one byte, so "::" becomes this byte and a space, which is trimmed.
inline constexpr std::string_view kDoubleColon = "::";
inline constexpr std::string_view kDoubleColonStandIn = "\x1e ";

struct CsvLayout {
  char separator = ',';
  std::vector<std::string> names;
  size_t data_offset = 0;  ///< where the first row of data may start
};

/// `sample` is the start of the file.
CsvLayout find_csv_layout(std::string_view sample, const std::string& file,
                          const FileOptions& options, const std::vector<ColumnRequest>& requests);

arrow::csv::ParseOptions parse_options(char separator, const FileOptions& options);

}  // namespace sparseloom::training
