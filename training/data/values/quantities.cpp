#include "training/data/values/quantities.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "training/data/values/date.h"
#include "training/data/values/number.h"

namespace sparseloom::training {
namespace {

/// `alternative` is a decimal comma, or the day before the month.
std::optional<double> parse(Quantity quantity, std::string_view text, bool alternative) {
  switch (quantity) {
    case Quantity::kNumber:
      return parse_number(text, alternative);
    case Quantity::kDate:
      return parse_date(text, alternative);
    default:
      return parse_time(text, alternative);
  }
}

/// Most numbers in most files are these, and have one reading.
std::optional<double> parse_short_integer(std::string_view text) {
  int64_t value = 0;
  for (const char c : text.substr(0, 15)) {
    if (!is_digit(c)) {
      return std::nullopt;
    }
    value = 10 * value + (c - '0');
  }
  return text.size() <= 15 ? std::optional<double>(value) : std::nullopt;
}

/// The convention that a column proves, if it holds nothing but such quantities.
std::optional<bool> evidence(const TextColumn& column, Quantity quantity,
                             const MissingValues& missing) {
  bool usual = true;
  bool alternative = true;
  for (const std::string_view cell : column.cells) {
    if (!missing.contains(cell) && (usual || alternative)) {
      usual = usual && parse(quantity, cell, false);
      alternative = alternative && parse(quantity, cell, true);
    }
  }
  return usual == alternative ? std::nullopt : std::optional(alternative);
}

/// Settles the convention of a column whose cell in `row` has two readings.
bool settle(const Block& block, size_t column, size_t row, Quantity quantity,
            const MissingValues& missing, std::optional<bool> earlier) {
  const std::vector<std::string_view>& cells = block.columns[column].cells;
  for (size_t later = row; later < cells.size(); ++later) {
    if (const std::optional<bool> alternative = only_reading(quantity, cells[later])) {
      return *alternative;
    }
  }
  // A point is a decimal point, except among semicolons, which go with decimal commas.
  const bool has_point = quantity == Quantity::kNumber && cells[row].find('.') != std::string::npos;
  if (has_point && (block.separator == 0 || (block.separator == ',' && earlier != true))) {
    return false;
  }
  for (const TextColumn& other : block.columns) {
    if (const std::optional<bool> alternative = evidence(other, quantity, missing)) {
      return *alternative;
    }
  }
  if (earlier) {
    note(concat(block.source.at(block.lines[row]), ": ", quote(cells[row]),
                " has two readings, and is read as ", quote(block.columns[column].name),
                " was written in the training data"));
    return *earlier;
  }
  if (has_point && block.separator != ';') {
    return false;
  }
  if (quantity == Quantity::kNumber && block.separator == ',') {
    note(concat(block.source.at(block.lines[row]), ": the comma in ", quote(cells[row]),
                " is taken to separate thousands; data.decimal can say otherwise"));
    return false;
  }
  block.fail(column, row,
             quantity == Quantity::kNumber
                 ? R"(is ambiguous; set data.decimal to "." or ",", whichever starts a fraction)"
                 : R"(is ambiguous; set data.date_order to "day_first" or "month_first")");
}

[[noreturn]] void refuse(const Block& block, size_t column, size_t row, Quantity quantity) {
  const bool is_number = quantity == Quantity::kNumber;
  if (could_be(quantity, block.columns[column].cells[row])) {
    block.fail(column, row, "is not written like the column's other values, or as ",
               is_number ? "data.decimal" : "data.date_order", " says");
  }
  block.fail(column, row, is_number ? "is not a finite number" : "is not a date",
             "; if it stands for a missing value, list it in data.missing");
}

}  // namespace

std::optional<bool> Conventions::find(const std::string& column, Quantity quantity) const {
  for (const Entry& entry : entries) {
    if (entry.column == column && entry.quantity == quantity) {
      return entry.is_alternative;
    }
  }
  return std::nullopt;
}

std::optional<bool> only_reading(Quantity quantity, std::string_view text) {
  const bool alternative = parse(quantity, text, true).has_value();
  return alternative != parse(quantity, text, false).has_value() ? std::optional(alternative)
                                                                 : std::nullopt;
}

void Spelling::clear_missing_in(Block& block) const {
  for (const auto& [name, spellings] : missing_in) {
    for (TextColumn& column : block.columns) {
      if (loose_name(column.name) == loose_name(name)) {
        const MissingValues listed(spellings);
        std::ranges::replace_if(column.cells, [&](auto cell) { return listed.contains(cell); }, "");
      }
    }
  }
}

bool could_be(Quantity quantity, std::string_view text) {
  return parse(quantity, text, false) || parse(quantity, text, true);
}

bool QuantityReader::settle_and_keep(const Block& block, size_t column, size_t row,
                                     Quantity quantity) {
  const std::string& name = block.columns[column].name;
  const std::optional<bool> earlier = earlier_.find(name, quantity);
  const bool is_alternative = settle(block, column, row, quantity, spelling_.missing, earlier);
  // The numbers of Parquet and JSON say nothing of how their owner writes.
  if (!earlier && (block.separator != 0 || quantity != Quantity::kNumber)) {
    earlier_.entries.push_back({name, quantity, is_alternative});
  }
  return is_alternative;
}

std::vector<double> QuantityReader::read(const Block& block, size_t column, Quantity quantity) {
  if (file_ != block.source.file) {
    file_ = block.source.file;
    conventions_.clear();
  }
  // Parquet and JSON have their own spelling of numbers.
  const auto decimal_comma = block.separator == 0 ? std::nullopt : spelling_.decimal_comma;
  std::optional<bool>& convention =
      conventions_
          .try_emplace({column, quantity},
                       quantity == Quantity::kNumber ? decimal_comma : spelling_.day_first)
          .first->second;

  std::vector<double> values(block.size(), NAN);
  const std::span<const std::string_view> cells = block.columns[column].cells;
  for (size_t row = 0, rows = values.size(); row < rows; ++row) {
    const std::string_view cell = cells[row];
    if (spelling_.missing.contains(cell)) {
      continue;
    }
    auto value = quantity == Quantity::kDate ? std::nullopt : parse_short_integer(cell);
    if (!value) {
      if (!convention && parse(quantity, cell, false) != parse(quantity, cell, true)) {
        convention = settle_and_keep(block, column, row, quantity);
      }
      value = parse(quantity, cell, convention.value_or(false));
    }
    if (!value) {
      refuse(block, column, row, quantity);
    }
    if (std::abs(*value) > std::numeric_limits<float>::max()) {
      block.fail(column, row, "is too large for float32");
    }
    values[row] = *value;
  }
  return values;
}

}  // namespace sparseloom::training
