// Values become the text that a CSV would hold, so that an id means the same in both.
#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <numeric>

#include "training/data/files/arrow_status.h"
#include "training/data/files/formats.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kBlockRows = 8192;

std::shared_ptr<arrow::LargeStringArray> to_text(std::shared_ptr<arrow::Array> values,
                                                 const std::string& what) {
  // pandas stores integers as floats when some are missing.
  if (arrow::is_floating(values->type_id())) {
    values = arrow::compute::Cast(*values, arrow::int64()).ValueOr(values);
  }
  return std::static_pointer_cast<arrow::LargeStringArray>(
      check_read(arrow::compute::Cast(*values, arrow::large_utf8()), what));
}

CellStore spell_values(const std::shared_ptr<arrow::Array>& values, const std::string& what) {
  const auto texts = to_text(values, what);
  CellStore store;
  for (int64_t row = 0; row < texts->length(); ++row) {
    store.text += texts->IsValid(row) ? texts->GetView(row) : "";
    store.end_cell();
  }
  return store;
}

CellStore spell_lists(const arrow::Array& values, const std::string& what) {
  const auto type = arrow::large_list(values.type()->field(0));
  const auto lists = std::static_pointer_cast<arrow::LargeListArray>(
      check_read(arrow::compute::Cast(values, type), what));
  const auto texts = to_text(lists->values(), what);
  CellStore store;
  for (int64_t row = 0; row < lists->length(); ++row) {
    const int64_t end = lists->IsValid(row) ? lists->value_offset(row + 1) : 0;
    for (int64_t i = lists->value_offset(row); i < end; ++i) {
      store.text.append(texts->IsValid(i) ? texts->GetView(i) : "").append(kListSeparator);
    }
    store.end_cell();
  }
  return store;
}

class ParquetReader final : public FileReader {
 public:
  explicit ParquetReader(std::string name) : name_(std::move(name)) {
    // Pages are read as they are needed, so memory does not depend on the size of a row group.
    parquet::ReaderProperties file_properties;
    file_properties.enable_buffered_stream();
    parquet::ArrowReaderProperties properties(/*use_threads=*/false);
    properties.set_pre_buffer(false);
    properties.set_batch_size(kBlockRows);
    parquet::arrow::FileReaderBuilder builder;
    check_read(builder.OpenFile(name_, /*memory_map=*/false, file_properties), name_);
    file_ = check_read(builder.properties(properties)->Build(), name_);
    check_read(file_->GetSchema(&schema_), name_);
  }

  std::vector<std::string> names() const override { return schema_->field_names(); }

  std::optional<Block> next(const std::vector<int>& positions) override {
    if (!batches_) {
      start(positions);
    }
    const auto batch = check_read(batches_->Next(), name_);
    if (!batch || batch->num_rows() == 0) {
      return std::nullopt;
    }
    check_read(batch->ValidateFull(), name_);
    const auto stores = std::make_shared<std::vector<CellStore>>(positions.size());
    Block block{.source = {name_, /*has_lines=*/false}, .storage = stores};
    block.lines.resize(batch->num_rows());
    std::iota(block.lines.begin(), block.lines.end(), rows_read_ + 1);
    rows_read_ += batch->num_rows();
    block.columns.resize(positions.size());
    for (size_t i = 0; i < positions.size(); ++i) {
      if (positions[i] != kAbsent) {
        const std::string& name = schema_->field(positions[i])->name();
        const std::string what = concat(name_, ", column ", quote(name));
        const auto values = batch->GetColumnByName(name);
        if (!values) {
          throw UserError("cannot read ", what);
        }
        block.columns[i].is_list = arrow::is_list(values->type_id());
        (*stores)[i] =
            block.columns[i].is_list ? spell_lists(*values, what) : spell_values(values, what);
        block.columns[i].cells = (*stores)[i].cells();
      }
    }
    return block;
  }

 private:
  void start(const std::vector<int>& positions) {
    const parquet::SchemaDescriptor& leaves = *file_->parquet_reader()->metadata()->schema();
    std::vector<int> wanted;
    for (int leaf = 0; leaf < leaves.num_columns(); ++leaf) {
      const int field = leaves.group_node()->FieldIndex(*leaves.GetColumnRoot(leaf));
      if (std::ranges::find(positions, field) != positions.end()) {
        wanted.push_back(leaf);
      }
    }
    std::vector<int> row_groups(file_->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    batches_ = check_read(file_->GetRecordBatchReader(row_groups, wanted), name_);
  }

  std::string name_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::shared_ptr<arrow::Schema> schema_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int64_t rows_read_ = 0;
};

}  // namespace

std::unique_ptr<FileReader> open_parquet(const std::filesystem::path& file) {
  return std::make_unique<ParquetReader>(file.string());
}

}  // namespace sparseloom::training
