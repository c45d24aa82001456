// Parquet files, and rows that cross Arrow's C data interface.
#include <arrow/array.h>
#include <arrow/array/builder_binary.h>
#include <arrow/c/bridge.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/writer.h>

#include "training/io/tables/arrow_status.h"
#include "training/io/tables/c_data.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kRowsInGroup = 1 << 16;

void require(const arrow::Status& status) {
  if (!status.ok()) {
    throw std::runtime_error("cannot write the output: " + status.ToString());
  }
}

template <typename T>
T require(arrow::Result<T> result) {
  require(result.status());
  return result.MoveValueUnsafe();
}

std::shared_ptr<arrow::Array> array_of(std::vector<std::string>& cells) {
  arrow::StringBuilder builder;
  require(builder.AppendValues(cells));
  return require(builder.Finish());
}

template <typename T>
std::shared_ptr<arrow::Array> array_of(std::vector<T>& cells) {
  using Array = typename arrow::CTypeTraits<T>::ArrayType;
  const int64_t length = std::ssize(cells);
  return std::make_shared<Array>(length, arrow::Buffer::FromVector(std::move(cells)));
}

std::shared_ptr<arrow::RecordBatch> record_batch(std::vector<OutputColumn> columns) {
  const int64_t rows = columns[0].rows();
  arrow::FieldVector fields;
  arrow::ArrayVector arrays;
  for (OutputColumn& column : columns) {
    auto array = std::visit([](auto& cells) { return array_of(cells); }, column.cells);
    if (column.width > 0) {
      array = require(arrow::FixedSizeListArray::FromArrays(array, static_cast<int>(column.width)));
    }
    fields.push_back(arrow::field(column.name, array->type()));
    arrays.push_back(std::move(array));
  }
  return arrow::RecordBatch::Make(arrow::schema(fields), rows, arrays);
}

class ParquetFormat : public TableFormat {
 public:
  ParquetFormat(const Draft& draft, const std::vector<OutputColumn>& layout)
      : file_(require(arrow::io::FileOutputStream::Open(draft.path().string()))),
        writer_(require(parquet::arrow::FileWriter::Open(
            *record_batch(layout)->schema(), arrow::default_memory_pool(), file_,
            parquet::WriterProperties::Builder().max_row_group_length(kRowsInGroup)->build()))) {}

  void write(const std::vector<OutputColumn>& columns) override {
    require(writer_->WriteRecordBatch(*record_batch(columns)));
  }

  void close() override {
    require(writer_->Close());
    require(file_->Close());
  }

 private:
  std::shared_ptr<arrow::io::FileOutputStream> file_;
  std::unique_ptr<parquet::arrow::FileWriter> writer_;
};

}  // namespace

std::unique_ptr<TableFormat> parquet_format(const Draft& file,
                                            const std::vector<OutputColumn>& layout) {
  return std::make_unique<ParquetFormat>(file, layout);
}

void export_rows(std::vector<OutputColumn> columns, ArrowRows to) {
  require(arrow::ExportRecordBatch(*record_batch(std::move(columns)), to.array, to.schema));
}

Input import_rows(const std::string& name, ArrowRows rows) {
  auto batch = check_read(arrow::ImportRecordBatch(rows.array, rows.schema), name);
  check_read(batch->ValidateFull(), name);
  return {name, std::move(batch)};
}

}  // namespace sparseloom::training
