// Every format of data file, seen as blocks of text cells.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "training/config/error.h"

namespace sparseloom::training {

/// What joins the elements of a list from Parquet or JSON in a cell.
inline constexpr std::string_view kListSeparator = "\x1f";

/// Settings for text files. What is empty is worked out from the file.
struct FileOptions {
  std::string separator;
  std::string encoding;
  std::vector<std::string> columns;  ///< the names, for a file without a header
  bool quoted = true;
};

struct ColumnRequest {
  std::string name;
  std::string asked_by;  ///< a config key or a flag, for messages
  bool optional = false;
};

struct TextColumn {
  std::string name;
  bool is_list = false;
  /// Without the spaces around them. Empty for a null; none at all for an absent optional column.
  std::vector<std::string_view> cells;
};

/// A file, as messages name it.
struct Source {
  std::string file;
  bool has_lines = true;  ///< Parquet has rows

  std::string at(int64_t line) const {
    return concat(file, has_lines ? ", line " : ", row ", line);
  }
};

/// Consecutive rows of one file.
struct Block {
  Source source;
  char separator = 0;               ///< of a delimited file
  std::vector<int64_t> lines;       ///< where each row starts, from 1
  std::vector<TextColumn> columns;  ///< one for each request
  std::shared_ptr<const void> storage;

  size_t size() const { return lines.size(); }
  void drop_rows(const std::vector<bool>& drop);

  /// Throws 'FILE, line N, column "NAME": "VALUE" message'.
  template <typename... Parts>
  [[noreturn]] void fail(size_t column, size_t row, const Parts&... message) const {
    const std::string_view cell = columns[column].cells[row];
    throw UserError(source.at(lines[row]), ", column ", quote(columns[column].name), ": ",
                    cell.empty() ? "the empty value" : quote(cell), " ", message...);
  }
};

/// One file in one format.
class FileReader {
 public:
  static constexpr int kAbsent = -1;

  virtual ~FileReader() = default;
  virtual std::vector<std::string> names() const = 0;
  /// The next rows, at least one, of the columns at these positions in names(), or kAbsent.
  virtual std::optional<Block> next(const std::vector<int>& positions) = 0;
};

/// Tells the format from the contents. The requests help to find the header.
std::unique_ptr<FileReader> open_file(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests);

/// A column's name without its letter case, spaces, hyphens and underscores.
std::string loose_name(std::string_view name);

/// The position of a column among the `names` of `file`. An exact match comes before a loose one.
int find_column(const std::vector<std::string>& names, const ColumnRequest& request,
                const std::string& file);

/// The requested columns of several files, one file after another.
class TableReader {
 public:
  TableReader(const std::vector<std::string>& paths, FileOptions options,
              std::vector<ColumnRequest> requests);

  std::optional<Block> next();

 private:
  std::vector<std::filesystem::path> files_;
  FileOptions options_;
  std::vector<ColumnRequest> requests_;
  size_t next_file_ = 0;
  std::unique_ptr<FileReader> reader_;
  std::vector<int> positions_;
};

}  // namespace sparseloom::training
