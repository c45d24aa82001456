#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "training/io/storage/files.h"

namespace sparseloom::training {

using Cells = std::variant<std::vector<std::string>, std::vector<float>, std::vector<double>,
                           std::vector<int64_t>, std::vector<int8_t>>;

struct OutputColumn {
  std::string name;
  Cells cells;
  /// If positive, each row has this many cells: a list in Parquet, and numbered columns in text.
  int64_t width = 0;

  template <typename T>
  void append(T cell) {
    std::get<std::vector<T>>(cells).push_back(std::move(cell));
  }
  int64_t rows() const;
};

/// One format of output file.
class TableFormat {
 public:
  virtual ~TableFormat() = default;
  virtual void write(const std::vector<OutputColumn>& columns) = 0;
  virtual void close() {}
};

/// `layout` gives the columns' names and types; its cells are not written.
std::unique_ptr<TableFormat> parquet_format(const Draft& file,
                                            const std::vector<OutputColumn>& layout);

/// A file's name, or else columns in memory.
struct Destination {
  std::string path;
  std::vector<OutputColumn>* columns = nullptr;
};

/// Writes Parquet, TSV or else CSV, by the name's ending; "-" is CSV on standard output. The file
/// appears only at `commit`.
class TableWriter {
 public:
  TableWriter(const Destination& to, const std::vector<OutputColumn>& layout);

  void write(const std::vector<OutputColumn>& columns) { format_->write(columns); }
  void commit();

 private:
  std::optional<Draft> draft_;
  std::unique_ptr<TableFormat> format_;
};

}  // namespace sparseloom::training
