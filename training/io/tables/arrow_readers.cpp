// Parquet files, and rows in memory.
#include <arrow/array.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "training/io/tables/arrow_status.h"
#include "training/io/tables/formats.h"
#include "training/io/tables/parquet_cells.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kBlockRows = 8192;
constexpr int64_t kBlockCells = 1 << 20;

/// A column of the file, or a member of a struct in one.
struct FlatColumn {
  std::string name;       ///< dotted
  std::vector<int> path;  ///< the field's position in the schema, and then in each struct
};

void flatten(const arrow::FieldVector& fields, const FlatColumn& parent,
             std::vector<FlatColumn>& columns) {
  for (int i = 0; const auto& field : fields) {
    FlatColumn column{parent.name + (parent.path.empty() ? "" : ".") + field->name(), parent.path};
    column.path.push_back(i++);
    if (field->type()->id() == arrow::Type::STRUCT && column.path.size() < kMaxDepth) {
      flatten(field->type()->fields(), column, columns);
    } else {
      columns.push_back(std::move(column));
    }
  }
}

class ArrowReader : public FileReader {
 public:
  std::vector<std::string> names() const override {
    std::vector<std::string> names(columns_.size());
    std::ranges::transform(columns_, names.begin(), &FlatColumn::name);
    return names;
  }

  std::optional<Block> next(const std::vector<Wanted>& wanted) override {
    std::shared_ptr<arrow::RecordBatch> batch;
    do {
      batch = next_batch(wanted);
    } while (batch && batch->num_rows() == 0);
    if (!batch) {
      return std::nullopt;
    }
    const auto storage = std::make_shared<ArrayStorage>();
    Block block{.source = {name_, /*has_lines=*/false}, .storage = storage};
    block.lines.resize(batch->num_rows());
    std::iota(block.lines.begin(), block.lines.end(), rows_read_ + 1);
    rows_read_ += batch->num_rows();
    block.columns.resize(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i].position != kAbsent) {
        const FlatColumn& column = columns_[wanted[i].position];
        const std::string what = name_ + ", column " + quote(column.name);
        auto values = batch->GetColumnByName(schema_->field(column.path.front())->name());
        if (!values) {
          throw UserError("cannot read ", what);
        }
        for (const int member : std::span(column.path).subspan(1)) {
          values = check_read(dynamic_cast<arrow::StructArray&>(*values).GetFlattenedField(member),
                              what);
        }
        block.columns[i].is_list = arrow::is_list(values->type_id());
        block.columns[i].cells = cells_of(values, wanted[i].as_text, what, *storage);
      }
    }
    return block;
  }

 protected:
  explicit ArrowReader(std::string name) : name_(std::move(name)) {}

  /// Null at the end. It need not have other columns than these.
  virtual std::shared_ptr<arrow::RecordBatch> next_batch(const std::vector<Wanted>& wanted) = 0;

  std::string name_;
  std::shared_ptr<arrow::Schema> schema_;
  std::vector<FlatColumn> columns_;
  int64_t rows_read_ = 0;
};

class ParquetReader final : public ArrowReader {
 public:
  explicit ParquetReader(std::string name) : ArrowReader(std::move(name)) {
    // Pages are read as they are needed, so memory does not depend on the size of a row group.
    parquet::ReaderProperties file_properties;
    file_properties.enable_buffered_stream();
    parquet::ArrowReaderProperties properties(/*use_threads=*/false);
    properties.set_pre_buffer(false);
    properties.set_arrow_extensions_enabled(true);
    // Spark's old timestamps reach years that nanoseconds do not.
    properties.set_coerce_int96_timestamp_unit(arrow::TimeUnit::MICRO);
    parquet::arrow::FileReaderBuilder builder;
    check_read(builder.OpenFile(name_, /*memory_map=*/false, file_properties), name_);
    file_ = check_read(builder.properties(properties)->Build(), name_);
    check_read(file_->GetSchema(&schema_), name_);
    flatten(schema_->fields(), {}, columns_);
  }

 private:
  std::shared_ptr<arrow::RecordBatch> next_batch(const std::vector<Wanted>& wanted) override {
    if (!batches_) {
      start(wanted);
    }
    auto batch = check_read(batches_->Next(), name_);
    check_read(batch ? batch->ValidateFull() : arrow::Status::OK(), name_);
    return batch;
  }

  void start(const std::vector<Wanted>& columns) {
    std::vector<bool> is_wanted(schema_->num_fields());
    for (const Wanted& column : columns) {
      if (column.position != kAbsent) {
        is_wanted[columns_[column.position].path.front()] = true;
      }
    }
    const parquet::SchemaDescriptor& leaves = *file_->parquet_reader()->metadata()->schema();
    std::vector<int> wanted;
    for (int leaf = 0; leaf < leaves.num_columns(); ++leaf) {
      if (is_wanted[leaves.group_node()->FieldIndex(*leaves.GetColumnRoot(leaf))]) {
        wanted.push_back(leaf);
      }
    }
    file_->set_batch_size(std::min(kBlockRows, 1 + kBlockCells / (1 + std::ssize(wanted))));
    std::vector<int> row_groups(file_->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    batches_ = check_read(file_->GetRecordBatchReader(row_groups, wanted), name_);
  }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

class MemoryReader final : public ArrowReader {
 public:
  MemoryReader(std::string name, std::shared_ptr<arrow::RecordBatch> rows)
      : ArrowReader(std::move(name)), rows_(std::move(rows)) {
    schema_ = rows_->schema();
    flatten(schema_->fields(), {}, columns_);
  }

 private:
  /// A copy of a part, since a slice of a list would bring all of the list's elements.
  std::shared_ptr<arrow::RecordBatch> next_batch(const std::vector<Wanted>& /*wanted*/) override {
    if (rows_read_ == rows_->num_rows()) {
      return nullptr;
    }
    if (rows_->num_rows() <= kBlockRows) {
      return rows_;
    }
    return check_read(arrow::ConcatenateRecordBatches({rows_->Slice(rows_read_, kBlockRows)}),
                      name_);
  }

  std::shared_ptr<arrow::RecordBatch> rows_;
};

}  // namespace

std::unique_ptr<FileReader> open_parquet(const std::filesystem::path& file) {
  return std::make_unique<ParquetReader>(file.string());
}

std::unique_ptr<FileReader> open_rows(std::string name, std::shared_ptr<arrow::RecordBatch> rows) {
  return std::make_unique<MemoryReader>(std::move(name), std::move(rows));
}

bool Input::is_long() const { return !rows || rows->num_rows() > kBlockRows; }

}  // namespace sparseloom::training
