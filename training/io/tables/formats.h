// The readers behind open_file.
#pragma once

#include "training/io/tables/table.h"
#include "training/io/tables/text.h"

namespace sparseloom::training {

/// Of nested objects and structs.
inline constexpr size_t kMaxDepth = 32;

std::unique_ptr<FileReader> open_csv(TextFile text, const FileOptions& options,
                                     const std::vector<ColumnRequest>& requests);
std::unique_ptr<FileReader> open_json_lines(TextFile text, const FileOptions& options,
                                            const std::vector<ColumnRequest>& requests);
std::unique_ptr<FileReader> open_parquet(const std::filesystem::path& file);

}  // namespace sparseloom::training
