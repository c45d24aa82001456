// The columns that a partitioned data set keeps in its folders' names, as in city=Paris/part-0.
#pragma once

#include "training/io/tables/table.h"

namespace sparseloom::training {

/// `open_file`, with a further column for each partition that the file has none for.
std::unique_ptr<FileReader> open_part(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests);

/// A digest of the values that partitions give to these columns. Empty if they give none.
std::string digest_partitions(const std::vector<std::string>& paths, const FileOptions& options,
                              const std::vector<ColumnRequest>& requests);

}  // namespace sparseloom::training
