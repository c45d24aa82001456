#include "training/model/pretrained.h"

#include <unordered_map>

#include "training/data/files/table.h"
#include "training/data/values/number.h"

namespace sparseloom::training {
namespace {

/// Appends the numbers of one row. The block's columns are the id, the list, then the numbered
/// ones.
void append_vector(const Block& block, size_t row, int64_t dim, std::vector<float>& values) {
  int64_t count = 0;
  for (size_t column = 1; column < block.columns.size(); ++column) {
    const std::vector<std::string_view>& cells = block.columns[column].cells;
    for (std::string_view rest = cells.empty() ? "" : cells[row]; !rest.empty(); ++count) {
      const std::string_view text = rest.substr(0, rest.find(kListSeparator));
      const std::optional<double> number = parse_number(text, /*decimal_comma=*/false);
      if (!number) {
        block.fail(column, row, "is not a number");
      }
      values.push_back(static_cast<float>(*number));
      rest.remove_prefix(std::min(rest.size(), text.size() + kListSeparator.size()));
    }
  }
  if (count != dim) {
    block.fail(0, row, "needs exactly ", dim, R"( numbers, in "vector" or from "vector_0" on)");
  }
}

void load_table(const Node& file, const Encoder& encoder, int64_t table, at::Tensor weights) {
  const int64_t dim = weights.size(1);
  std::unordered_map<std::string, int64_t> unfilled;
  for (int64_t row = 0; row < weights.size(0); ++row) {
    unfilled.emplace(encoder.id(table, row), row);
  }
  std::vector<ColumnRequest> requests = {{"id", file.path()}, {"vector", file.path(), true}};
  // One more than needed, to notice vectors that are too long.
  for (int64_t i = 0; i <= dim; ++i) {
    requests.push_back({concat("vector_", i), file.path(), true});
  }

  TableReader reader({file.text()}, {}, requests);
  while (const std::optional<Block> block = reader.next()) {
    std::vector<int64_t> rows;
    std::vector<float> values;
    for (size_t row = 0; row < block->size(); ++row) {
      if (const auto found = unfilled.extract(std::string(block->columns[0].cells[row]))) {
        rows.push_back(found.mapped());
        append_vector(*block, row, dim, values);
      }
    }
    weights.index_copy_(0, at::tensor(rows).to(weights.device()),
                        at::tensor(values).view({std::ssize(rows), dim}).to(weights.options()));
  }
  note(concat(file.path(), " has vectors for ", weights.size(0) - std::ssize(unfilled), " of ",
              weights.size(0), " rows"));
}

}  // namespace

void load_pretrained(const Node& config, const Encoder& encoder, Model& model) {
  for (int64_t table = 0; table < std::ssize(model.tables()); ++table) {
    const TableConfig& settings = *model.tables()[table].config;
    if (const Node file = config["tables"][settings.name]["pretrained"]) {
      if (settings.dynamic) {
        file.fail("a dynamic table starts empty");
      }
      load_table(file, encoder, table, model.inputs().embedding()->table(settings.name));
    }
  }
}

}  // namespace sparseloom::training
