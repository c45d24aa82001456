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
std::unique_ptr<FileReader> open_rows(std::string name, std::shared_ptr<arrow::RecordBatch> rows);

/// Whether a file that starts so is in the form of LIBSVM or of libffm.
bool is_libsvm(std::string_view start);
std::unique_ptr<FileReader> open_libsvm(TextFile text, const FileOptions& options,
                                        const std::vector<ColumnRequest>& requests);

}  // namespace sparseloom::training
