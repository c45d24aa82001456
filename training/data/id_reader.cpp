#include "training/data/id_reader.h"

#include <algorithm>

#include "training/data/values/ids.h"

namespace sparseloom::training {
namespace {

std::vector<ColumnRequest> id_requests(const DataSpec& spec, const Input& input,
                                       const std::string& flag, const std::vector<Texts>& columns,
                                       const Texts& copy_columns, const std::string& encoding) {
  std::vector<ColumnRequest> requests;
  requests.reserve(columns.size() + copy_columns.size());
  for (const Texts& names : columns) {
    const std::optional<std::string> found = column_among(names, spec, input, encoding);
    if (!found) {
      throw UserError(flag, ": ", input.name(), " has no column ", quote(names[0]),
                      input.rows ? "" : "; a plain list of ids needs that name as its first line");
    }
    requests.push_back({*found, flag, /*optional=*/false, spec.spelling.is_format_1});
  }
  for (const std::string& name : copy_columns) {
    requests.push_back({name, "a column to copy", /*optional=*/false, /*as_text=*/true});
  }
  return requests;
}

}  // namespace

std::optional<std::string> column_among(const Texts& names, const DataSpec& spec,
                                        const Input& input, const std::string& encoding) {
  std::vector<ColumnRequest> requests;
  for (const std::string& name : names) {
    requests.push_back({name, "", /*optional=*/true});
  }
  const TableReader reader(input, spec.other_file_options(encoding), requests);
  const auto found = find_columns(reader.names(), requests, input.name());
  for (size_t i = 0; i < names.size(); ++i) {
    if (found[i].position != FileReader::kAbsent) {
      return names[i];
    }
  }
  return std::nullopt;
}

IdReader::IdReader(const DataSpec& spec, const Input& input, const std::string& flag,
                   const std::vector<Texts>& columns, const Texts& copy_columns,
                   const std::string& encoding)
    : spec_(spec),
      id_columns_(columns.size()),
      reader_(input, spec.other_file_options(encoding),
              id_requests(spec, input, flag, columns, copy_columns, encoding)) {}

std::optional<IdRows> IdReader::next(size_t limit) {
  if (!block_ || used_ == block_->size()) {
    block_ = reader_.next();
    used_ = 0;
  }
  if (!block_) {
    return std::nullopt;
  }
  const size_t count = std::min(limit, block_->size() - used_);
  Ids ids(spec_.spelling, block_->separator);
  IdRows rows;
  for (size_t position = 0; position < block_->columns.size(); ++position) {
    const CellColumn& column = block_->columns[position];
    const bool is_id = position < id_columns_;
    if (is_id && column.is_list) {
      block_->fail(position, used_, "is a list, where one id belongs");
    }
    Texts& texts = (is_id ? rows.ids : rows.copied).emplace_back();
    for (const Cell& cell : std::span(column.cells).subspan(used_, count)) {
      texts.push_back(is_id ? std::string(ids.of(cell)) : cell.spelled());
    }
  }
  used_ += count;
  return rows;
}

}  // namespace sparseloom::training
