#include <arrow/array.h>
#include <arrow/array/builder_binary.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/writer.h>

#include "training/io/tables/table_writer.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kRowsInGroup = 1 << 16;

void require(const arrow::Status& status) {
  if (!status.ok()) {
    throw std::runtime_error("cannot write Parquet: " + status.ToString());
  }
}

template <typename T>
T require(arrow::Result<T> result) {
  require(result.status());
  return result.MoveValueUnsafe();
}

std::shared_ptr<arrow::Array> array_of(const std::vector<std::string>& cells) {
  arrow::StringBuilder builder;
  require(builder.AppendValues(cells));
  return require(builder.Finish());
}

template <typename T>
std::shared_ptr<arrow::Array> array_of(const std::vector<T>& cells) {
  using Array = typename arrow::CTypeTraits<T>::ArrayType;
  return std::make_shared<Array>(cells.size(), arrow::Buffer::Wrap(cells));
}

std::shared_ptr<arrow::RecordBatch> record_batch(const std::vector<OutputColumn>& columns) {
  arrow::FieldVector fields;
  arrow::ArrayVector arrays;
  for (const OutputColumn& column : columns) {
    auto array = std::visit([](const auto& cells) { return array_of(cells); }, column.cells);
    if (column.width > 0) {
      array = require(arrow::FixedSizeListArray::FromArrays(array, static_cast<int>(column.width)));
    }
    fields.push_back(arrow::field(column.name, array->type()));
    arrays.push_back(std::move(array));
  }
  return arrow::RecordBatch::Make(arrow::schema(fields), columns[0].rows(), arrays);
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

}  // namespace sparseloom::training
