// The columns that a partitioned data set keeps in its folders' names, as in city=Paris/part-0.
#pragma once

#include "training/data/files/table.h"

namespace sparseloom::training {

struct Partition {
  std::string column;
  std::string value;
};

/// From the outermost folder to the innermost.
std::vector<Partition> partitions_of(const std::filesystem::path& file);

/// `open_file`, with a further column for each partition that the file has none for.
std::unique_ptr<FileReader> open_part(const std::filesystem::path& file, const FileOptions& options,
                                      std::vector<ColumnRequest> requests);

}  // namespace sparseloom::training
