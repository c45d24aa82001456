#include "training/data/files/table.h"

#include <algorithm>

#include "training/data/files/formats.h"
#include "training/data/files/partitions.h"
#include "training/data/files/paths.h"
#include "training/data/values/cell.h"

namespace sparseloom::training {

std::vector<std::string_view> CellStore::cells() const {
  std::vector<std::string_view> views;
  views.reserve(ends.size());
  size_t start = 0;
  for (const size_t end : ends) {
    views.push_back(trim(std::string_view(text).substr(start, end - start)));
    start = end;
  }
  return views;
}

void Block::drop_rows(const std::vector<bool>& drop) {
  const auto compact = [&](auto& values) {
    size_t kept = 0;
    for (size_t row = 0; row < values.size(); ++row) {
      values[kept] = values[row];
      kept += drop[row] ? 0 : 1;
    }
    values.resize(kept);
  };
  compact(lines);
  for (TextColumn& column : columns) {
    compact(column.cells);
  }
}

std::unique_ptr<FileReader> open_file(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests) {
  if (first_bytes(file) == "PAR1") {
    return open_parquet(file);
  }
  TextFile text(file, options.encoding);
  if (trim(text.pending()).starts_with('{')) {
    return open_json_lines(std::move(text));
  }
  if (file.extension() == ".json" || file.extension() == ".jsonl") {
    throw UserError(file.string(), ": is not JSON Lines, which has one object on each line");
  }
  return open_csv(std::move(text), options, requests);
}

std::string loose_name(std::string_view name) {
  std::string loose = lower_case(trim(name));
  std::erase_if(loose, [](char c) { return c == ' ' || c == '_' || c == '-' || c == '\n'; });
  return loose;
}

int find_column(const std::vector<std::string>& names, const ColumnRequest& request,
                const std::string& file) {
  std::vector<int> exact, loose;
  const std::string wanted = loose_name(request.name);
  for (int i = 0; i < std::ssize(names); ++i) {
    if (loose_name(names[i]) == wanted) {
      (names[i] == request.name ? exact : loose).push_back(i);
    }
  }
  const std::vector<int>& matches = exact.empty() ? loose : exact;
  if (matches.size() > 1) {
    throw UserError(file, ": columns ", matches[0] + 1, " and ", matches[1] + 1,
                    " are both called ", quote(request.name), "; rename one");
  }
  if (matches.empty() && !request.optional) {
    const bool headerless = std::ranges::any_of(names, is_integer);
    throw UserError(request.asked_by, ": ", file, " has no column ", quote(request.name),
                    headerless ? "; if it has no header, name its columns in data.columns"
                               : suggest(request.name, names));
  }
  return matches.empty() ? FileReader::kAbsent : matches[0];
}

TableReader::TableReader(const std::vector<std::string>& paths, FileOptions options,
                         std::vector<ColumnRequest> requests)
    : files_(input_files(paths)), options_(std::move(options)), requests_(std::move(requests)) {}

std::optional<Block> TableReader::next() {
  while (reader_ || next_file_ < files_.size()) {
    if (!reader_) {
      const std::filesystem::path& file = files_[next_file_++];
      if (files_.size() > 1 && std::filesystem::is_empty(file)) {
        continue;  // Jobs that write parts leave an empty one for an empty partition.
      }
      reader_ = open_part(file, options_, requests_);
      const std::vector<std::string> names = reader_->names();
      positions_.clear();
      for (const ColumnRequest& request : requests_) {
        positions_.push_back(find_column(names, request, file.string()));
      }
    }
    if (std::optional<Block> block = reader_->next(positions_)) {
      for (size_t i = 0; i < requests_.size(); ++i) {
        block->columns[i].name = requests_[i].name;
      }
      return block;
    }
    reader_.reset();
  }
  return std::nullopt;
}

}  // namespace sparseloom::training
