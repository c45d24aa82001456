#include "training/model/pretrained.h"

#include <charconv>

#include "training/data/pretrained_file.h"
#include "training/io/values/number.h"

namespace sparseloom::training {
namespace {

/// Appends the numbers of one row. The block's columns are the id, the list, then the numbered
/// ones.
void append_vector(const Block& block, size_t row, int64_t dim, std::vector<float>& values) {
  int64_t count = 0;
  for (size_t column = 1; column < block.columns.size(); ++column) {
    const std::vector<Cell>& cells = block.columns[column].cells;
    if (cells.empty() || cells[row].empty()) {
      continue;
    }
    for (const Cell& cell :
         cells[row].is_list() ? cells[row].elements() : std::span(&cells[row], 1)) {
      const std::optional<double> number =
          number_in(cell, /*decimal_comma=*/block.separator == ';');
      if (!number || !std::isfinite(static_cast<float>(*number))) {
        block.fail(column, row, "is not a finite float32 number");
      }
      values.push_back(static_cast<float>(*number));
      ++count;
    }
  }
  if (count != dim) {
    block.fail(0, row, "needs exactly ", dim, R"( numbers, in "vector" or from "vector_0" on)");
  }
}

constexpr const char* kHashedNeeds =
    "a table with hash_buckets keeps no ids, and takes only the export of one like it";

/// The table's row for each id.
std::vector<int32_t> rows_named(const Block& block, std::span<const std::string_view> ids,
                                const Encoder& encoder, int64_t table) {
  const TableInfo& info = encoder.schema().tables[table];
  if (!info.hashed) {
    return encoder.rows_of(table, ids);
  }
  std::vector<int32_t> rows(ids.size(), -1);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (std::from_chars(ids[i].begin(), ids[i].end(), rows[i]).ptr != ids[i].end() || rows[i] < 0 ||
        rows[i] >= info.rows) {
      block.fail(0, i, "is not the number of a row; ", kHashedNeeds);
    }
  }
  return rows;
}

/// Fills the rows that this rank holds.
void load_table(const Node& file, const Encoder& encoder, int64_t table, const Model& model) {
  const TableInfo& info = encoder.schema().tables[table];
  const Embedding& embedding = model.inputs().embedding();
  const at::Tensor weights = embedding->local_shard(info.name);
  const at::Tensor held = embedding->local_ids(info.name);
  const int64_t dim = weights.size(1);
  std::vector<int32_t> local_rows(info.rows, -1);
  for (int32_t row = 0; row < weights.size(0); ++row) {
    local_rows[held.const_data_ptr<int64_t>()[row]] = row;
  }
  std::vector<ColumnRequest> requests = {{"vector", file.path(), true}};
  // One more than needed, to notice vectors that are too long.
  for (int64_t i = 0; i <= dim; ++i) {
    requests.push_back({concat("vector_", i), file.path(), true});
  }

  std::vector<bool> is_filled(info.rows);
  for_each_pretrained(file.text(), file.path(), requests, [&](const Block& block, auto ids) {
    std::vector<int64_t> rows;
    std::vector<float> values;
    for (size_t i = 0; const int32_t row : rows_named(block, ids, encoder, table)) {
      if (row > 0 || info.hashed || ids[i] == kUnseenId) {
        if (is_filled[row]) {
          block.fail(0, i, "has a vector on an earlier row too");
        }
        is_filled[row] = true;
        if (local_rows[row] >= 0) {
          rows.push_back(local_rows[row]);
          append_vector(block, i, dim, values);
        }
      }
      ++i;
    }
    weights.index_copy_(0, at::tensor(rows).to(weights.device()),
                        at::tensor(values).view({std::ssize(rows), dim}).to(weights.options()));
  });
  const int64_t filled = std::count(is_filled.begin(), is_filled.end(), true);
  if (info.hashed && filled != info.rows) {
    file.fail("has ", filled, " of the table's ", info.rows, " rows; ", kHashedNeeds);
  }
  note(concat(file.path(), " has vectors for ", filled, " of ", info.rows, " rows"));
}

}  // namespace

void load_pretrained(const Node& config, const Encoder& encoder, Model& model) {
  for (int64_t table = 0; table < std::ssize(model.tables()); ++table) {
    const TableConfig& settings = *model.tables()[table].config;
    if (const Node file = config["tables"][settings.name]["pretrained"]) {
      if (settings.dynamic) {
        file.fail("a dynamic table starts empty");
      }
      load_table(file, encoder, table, model);
    }
  }
}

}  // namespace sparseloom::training
