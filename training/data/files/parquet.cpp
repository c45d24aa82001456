// Values become the text that a CSV would hold, so that an id means the same in both.
#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "training/data/files/arrow_status.h"
#include "training/data/files/formats.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kBlockRows = 8192;

/// The text of each value of an array.
class Texts {
 public:
  Texts(const arrow::Array& values, const std::string& what) {
    const auto texts = arrow::compute::Cast(values, arrow::large_utf8());
    if (texts.status().IsNotImplemented()) {
      throw UserError(what, ": holds ", values.type()->ToString(), ", which is neither text nor a ",
                      "number; leave the column out, as with init --ignore");
    }
    texts_ = std::static_pointer_cast<arrow::LargeStringArray>(check_read(texts, what));
    if (arrow::is_floating(values.type_id())) {
      numbers_ = std::static_pointer_cast<arrow::DoubleArray>(
          check_read(arrow::compute::Cast(values, arrow::float64()), what));
    }
  }

  void append(int64_t i, std::string& text) const {
    if (texts_->IsNull(i) || (numbers_ && std::isnan(numbers_->Value(i)))) {
      return;
    }
    // pandas stores integers as floats when some are missing.
    const double number = numbers_ ? numbers_->Value(i) : NAN;
    if (number == std::floor(number) && std::abs(number) < 0x1p63) {
      text += std::to_string(static_cast<int64_t>(number));
    } else {
      text += texts_->GetView(i);
    }
  }

 private:
  std::shared_ptr<arrow::LargeStringArray> texts_;
  std::shared_ptr<arrow::DoubleArray> numbers_;  // null unless the values are floating
};

CellStore spell_values(const arrow::Array& values, const std::string& what) {
  const Texts texts(values, what);
  CellStore store;
  for (int64_t row = 0; row < values.length(); ++row) {
    texts.append(row, store.text);
    store.end_cell();
  }
  return store;
}

CellStore spell_lists(const arrow::Array& values, const std::string& what) {
  const auto type = arrow::large_list(values.type()->field(0));
  const auto lists = std::static_pointer_cast<arrow::LargeListArray>(
      check_read(arrow::compute::Cast(values, type), what));
  const Texts texts(*lists->values(), what);
  CellStore store;
  for (int64_t row = 0; row < lists->length(); ++row) {
    const int64_t end = lists->IsValid(row) ? lists->value_offset(row + 1) : 0;
    for (int64_t i = lists->value_offset(row); i < end; ++i) {
      texts.append(i, store.text);
      store.text += kListSeparator;
    }
    store.end_cell();
  }
  return store;
}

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
    flatten(schema_->fields(), {}, columns_);
  }

  std::vector<std::string> names() const override {
    std::vector<std::string> names(columns_.size());
    std::ranges::transform(columns_, names.begin(), &FlatColumn::name);
    return names;
  }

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
        const FlatColumn& column = columns_[positions[i]];
        const std::string what = concat(name_, ", column ", quote(column.name));
        auto values = batch->GetColumnByName(schema_->field(column.path.front())->name());
        if (!values) {
          throw UserError("cannot read ", what);
        }
        for (const int member : std::span(column.path).subspan(1)) {
          values = check_read(dynamic_cast<arrow::StructArray&>(*values).GetFlattenedField(member),
                              what);
        }
        block.columns[i].is_list = arrow::is_list(values->type_id());
        (*stores)[i] =
            block.columns[i].is_list ? spell_lists(*values, what) : spell_values(*values, what);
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
      if (std::ranges::any_of(positions, [&](int position) {
            return position != kAbsent && columns_[position].path.front() == field;
          })) {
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
  std::vector<FlatColumn> columns_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int64_t rows_read_ = 0;
};

}  // namespace

std::unique_ptr<FileReader> open_parquet(const std::filesystem::path& file) {
  return std::make_unique<ParquetReader>(file.string());
}

}  // namespace sparseloom::training
