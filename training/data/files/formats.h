// The readers behind open_file.
#pragma once

#include "training/data/files/table.h"
#include "training/data/files/text.h"

namespace sparseloom::training {

/// Of nested objects and structs.
inline constexpr size_t kMaxDepth = 32;

std::unique_ptr<FileReader> open_csv(TextFile text, const FileOptions& options,
                                     const std::vector<ColumnRequest>& requests);
std::unique_ptr<FileReader> open_json_lines(TextFile text);
std::unique_ptr<FileReader> open_parquet(const std::filesystem::path& file);

/// The cells of a column, for a reader that has to spell them out itself.
struct CellStore {
  std::string text;
  std::vector<size_t> ends;

  void end_cell() { ends.push_back(text.size()); }
  std::vector<std::string_view> cells() const;
};

}  // namespace sparseloom::training
