// Every format of data file, seen as blocks of cells.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "training/config/error.h"
#include "training/io/values/cell.h"

namespace arrow {
class RecordBatch;
}

namespace sparseloom::training {

inline constexpr size_t kMaxColumns = 10'000;

/// Settings for text files. What is empty is worked out from the file.
struct FileOptions {
  std::string separator;
  std::string encoding;              ///< UTF-8 if empty
  std::vector<std::string> columns;  ///< the names, for a file without a header
  /// By default they are, but a value that looks like rows between two stray quotes is refused.
  std::optional<bool> quoted;
  bool escaped = false;           ///< a backslash makes the next character text
  bool wants_every_name = false;  ///< those that JSON Lines has only far down, too
};

struct ColumnRequest {
  std::string name;
  std::string asked_by;  ///< a config key or a flag, for messages
  bool optional = false;
  /// Dates and fractions as the file's own tools print them, and not as values.
  bool as_text = false;
  bool is_read = true;  ///< false for one that only helps to find the header
};

struct CellColumn {
  std::string name;
  bool is_list = false;
  /// Text is without the spaces around it. There are none for an absent optional column.
  std::vector<Cell> cells;
};

/// A file, as messages name it.
struct Source {
  std::string file;
  bool has_lines = true;  ///< Parquet has rows

  std::string at(int64_t line) const {
    return concat(file, has_lines ? ", line " : ", row ", line);
  }
};

/// Notes "FILE: skipped 3 rows `which`".
void note_skipped(const std::string& file, int64_t count, const char* noun,
                  const std::string& which);

/// Consecutive rows of one file.
struct Block {
  Source source;
  char separator = 0;               ///< of a delimited file
  std::vector<int64_t> lines;       ///< where each row starts, from 1
  std::vector<CellColumn> columns;  ///< one for each request
  std::shared_ptr<const void> storage;

  size_t size() const { return lines.size(); }
  void drop_rows(const std::vector<bool>& drop);

  /// Throws 'FILE, line N, column "NAME": "VALUE" message'.
  template <typename... Parts>
  [[noreturn]] void fail(size_t column, size_t row, const Parts&... message) const {
    const std::string cell = columns[column].cells[row].spelled();
    throw UserError(source.at(lines[row]), ", column ", quote(columns[column].name), ": ",
                    cell.empty() ? "the empty value" : quote(cell), " ", message...);
  }
};

/// One file in one format.
class FileReader {
 public:
  static constexpr int kAbsent = -1;

  struct Wanted {
    int position = kAbsent;  ///< in names()
    bool as_text = false;
  };

  virtual ~FileReader() = default;
  virtual std::vector<std::string> names() const = 0;
  /// The next rows, at least one. Every call must want the same columns.
  virtual std::optional<Block> next(const std::vector<Wanted>& columns) = 0;
  /// The last few lines that were read, if the format has them.
  virtual std::string last_lines() const { return ""; }
};

/// Tells the format from the contents. The requests help to find the header.
std::unique_ptr<FileReader> open_file(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests);

/// A column's name without its letter case, spaces, hyphens and underscores.
std::string loose_name(std::string_view name);

/// Whether pandas, R or Spark gives this name to the numbers of the rows.
bool is_stored_index(std::string_view name);

/// As pandas calls a column that has no name; `find_columns` knows it by that.
inline std::string unnamed(size_t position) { return concat("Unnamed: ", position); }

/// The columns among the `names` of `file`. An exact match comes before a loose one.
std::vector<FileReader::Wanted> find_columns(const std::vector<std::string>& names,
                                             const std::vector<ColumnRequest>& requests,
                                             const std::string& file);

/// Files, folders and globs, or else rows in memory.
struct Input {
  std::vector<std::string> paths;  ///< of rows in memory, what messages call them
  std::shared_ptr<arrow::RecordBatch> rows;

  Input() = default;
  Input(std::vector<std::string> files) : paths(std::move(files)) {}
  /// An empty path is no input.
  Input(const std::string& path, std::shared_ptr<arrow::RecordBatch> in_memory = nullptr)
      : paths(path.empty() ? 0 : 1, path), rows(std::move(in_memory)) {}

  bool empty() const { return paths.empty(); }
  const std::string& name() const { return paths.at(0); }
  /// Whether it is worth reading ahead on another thread.
  bool is_long() const;
};

/// The requested columns of several files, one file after another.
class TableReader {
 public:
  TableReader(const Input& input, FileOptions options, std::vector<ColumnRequest> requests);

  /// The columns of the first file that is not empty.
  std::vector<std::string> names() const;
  std::optional<Block> next();

 private:
  std::unique_ptr<FileReader> open(const std::filesystem::path& file) const;
  void close_file();

  std::shared_ptr<arrow::RecordBatch> rows_;
  std::vector<std::filesystem::path> files_;
  FileOptions options_;
  std::vector<ColumnRequest> requests_;
  size_t next_file_ = 0;
  std::unique_ptr<FileReader> reader_;
  std::vector<FileReader::Wanted> columns_;
  std::optional<std::string> first_row_;
  std::string last_rows_;
};

}  // namespace sparseloom::training
