#include "training/io/tables/table.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "training/config/console.h"
#include "training/io/tables/formats.h"
#include "training/io/tables/partitions.h"
#include "training/io/tables/paths.h"
#include "training/io/tables/totals.h"
#include "training/io/values/words.h"

namespace sparseloom::training {

namespace {

/// The text in some rows, a line for each.
std::string texts_between(const Block& block, size_t first, size_t end) {
  std::string text;
  for (size_t row = first; row < end; ++row) {
    for (const CellColumn& column : block.columns) {
      if (!column.cells.empty() && column.cells[row].is_text()) {
        text.append(" ").append(column.cells[row].text());
      }
    }
    text += '\n';
  }
  return text;
}

}  // namespace

void note_skipped(const std::string& file, int64_t count, const char* noun,
                  const std::string& which) {
  note(concat(file, ": skipped ", count, " ", noun, count == 1 ? " " : "s ", which));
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
  for (CellColumn& column : columns) {
    compact(column.cells);
  }
}

std::unique_ptr<FileReader> open_file(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests) {
  if (is_parquet(file)) {
    return open_parquet(file);
  }
  TextFile text(file, options.encoding);
  if (trim(text.pending()).starts_with('{')) {
    return open_json_lines(std::move(text), options, requests);
  }
  if (options.separator.empty() && options.columns.empty() && is_libsvm(text.pending())) {
    return open_libsvm(std::move(text), options, requests);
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

bool is_stored_index(std::string_view name) {
  const std::string loose = loose_name(name);
  const std::string_view stem(loose.data(), loose.find_last_not_of("0123456789.") + 1);
  return loose.empty() || name.starts_with("...") || stem == "unnamed:" || stem == "indexlevel";
}

std::vector<FileReader::Wanted> find_columns(const std::vector<std::string>& names,
                                             const std::vector<ColumnRequest>& requests,
                                             const std::string& file) {
  std::map<std::string, std::vector<int>> by_loose_name;
  for (int i = 0; i < std::ssize(names); ++i) {
    by_loose_name[loose_name(names[i])].push_back(i);
    if (names[i].empty()) {
      by_loose_name[loose_name(unnamed(i))].push_back(i);
    }
  }
  std::vector<FileReader::Wanted> columns;
  for (const ColumnRequest& request : requests) {
    std::vector<int> matches = by_loose_name[loose_name(request.name)];
    const auto is_exact = [&](int i) { return names[i] == request.name; };
    if (std::ranges::any_of(matches, is_exact)) {
      std::erase_if(matches, std::not_fn(is_exact));
    }
    if (matches.size() > 1 && request.is_read) {
      throw UserError(file, ": columns ", matches[0] + 1, " and ", matches[1] + 1,
                      " are both called ", quote(request.name), "; rename one");
    }
    if (matches.empty() && !request.optional) {
      const bool headerless = std::ranges::any_of(names, is_integer);
      throw UserError(request.asked_by, ": ", file, " has no column ", quote(request.name),
                      headerless ? "; if it has no header, name its columns in data.columns"
                                 : suggest(request.name, names));
    }
    const bool is_absent = matches.empty() || !request.is_read;
    columns.push_back({is_absent ? FileReader::kAbsent : matches[0], request.as_text});
  }
  return columns;
}

TableReader::TableReader(const Input& input, FileOptions options,
                         std::vector<ColumnRequest> requests)
    : rows_(input.rows),
      files_(rows_ ? std::vector<std::filesystem::path>{input.name()} : input_files(input.paths)),
      options_(std::move(options)),
      requests_(std::move(requests)) {}

std::unique_ptr<FileReader> TableReader::open(const std::filesystem::path& file) const {
  return rows_ ? open_rows(file.string(), rows_) : open_part(file, options_, requests_);
}

std::vector<std::string> TableReader::names() const {
  const auto is_filled = [](const auto& file) { return !std::filesystem::is_empty(file); };
  return open(*std::find_if(files_.begin(), files_.end() - 1, is_filled))->names();
}

std::optional<Block> TableReader::next() {
  Console::current().stop_if_wanted();
  while (reader_ || next_file_ < files_.size()) {
    if (!reader_) {
      const std::filesystem::path& file = files_[next_file_++];
      if (files_.size() > 1 && std::filesystem::is_empty(file)) {
        continue;  // Jobs that write parts leave an empty one for an empty partition.
      }
      reader_ = open(file);
      columns_ = find_columns(reader_->names(), requests_, file.string());
    }
    if (std::optional<Block> block = reader_->next(columns_)) {
      for (size_t i = 0; i < requests_.size(); ++i) {
        block->columns[i].name = requests_[i].name;
      }
      const size_t size = block->size();
      first_row_ = first_row_ ? first_row_ : texts_between(*block, 0, 1);
      last_rows_ = block->separator != 0
                       ? reader_->last_lines()
                       : texts_between(*block, size - std::min<size_t>(size, 3), size);
      return block;
    }
    close_file();
  }
  return std::nullopt;
}

void TableReader::close_file() {
  const bool has_lines = !std::exchange(reader_, nullptr)->last_lines().empty();
  if (!may_hold_totals(std::exchange(first_row_, {}).value_or("") +
                       std::exchange(last_rows_, ""))) {
    return;
  }
  // In text, the title may be in any column. Other formats have columns that cannot be read.
  const std::unique_ptr<FileReader> again = open(files_[next_file_ - 1]);
  std::vector<FileReader::Wanted> columns(has_lines ? again->names().size() : 0);
  for (int position = 0; FileReader::Wanted& column : columns) {
    column.position = position++;
  }
  if (!has_lines) {
    std::ranges::copy_if(columns_, std::back_inserter(columns),
                         [](auto column) { return column.position != FileReader::kAbsent; });
  }
  refuse_totals(*again, columns);
}

}  // namespace sparseloom::training
