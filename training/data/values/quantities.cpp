#include "training/data/values/quantities.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <span>

#include "training/io/values/date.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// `alternative` is a decimal comma, or the day before the month.
bool reads(Quantity quantity, std::string_view text, bool alternative) {
  return quantity == Quantity::kNumber ? parse_number(text, alternative).has_value()
                                       : parse_date(text, alternative).has_value();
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

std::optional<Ticks> ticks_in(const Cell& cell) {
  if (!cell.is_text()) {
    return cell.type() == Cell::Type::kInteger ? std::optional<Ticks>(cell.integer())
                                               : std::optional<Ticks>(number_in(cell, false));
  }
  const std::string_view text = cell.text();
  int64_t whole = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), whole);
  if (end == text.end() && error == std::errc()) {
    return whole;
  }
  if (end != text.begin() && end != text.end() && (*end == '-' || *end == '/')) {
    return std::nullopt;  // A date, found without trying every spelling of a number.
  }
  const std::optional<double> number = parse_number(text, /*decimal_comma=*/false);
  return number ? number : parse_number(text, /*decimal_comma=*/true);
}

/// The convention that a column proves, if it holds nothing but such quantities.
std::optional<bool> evidence(const CellColumn& column, Quantity quantity,
                             const MissingValues& missing) {
  bool usual = true;
  bool alternative = true;
  for (const Cell& cell : column.cells) {
    if (!missing.contains(cell) && (usual || alternative)) {
      usual = usual && cell.is_text() && reads(quantity, cell.text(), false);
      alternative = alternative && cell.is_text() && reads(quantity, cell.text(), true);
    }
  }
  return usual == alternative ? std::nullopt : std::optional(alternative);
}

[[noreturn]] void refuse(const Block& block, size_t column, size_t row, Quantity quantity) {
  const bool is_number = quantity == Quantity::kNumber;
  if (const Cell& cell = block.columns[column].cells[row];
      cell.is_text() && could_be(quantity, cell.text())) {
    block.fail(column, row, "is not written like the column's other values, or as ",
               is_number ? "data.decimal" : "data.date_order", " says");
  }
  block.fail(column, row, is_number ? "is not a finite number" : "is not a date",
             "; if it stands for a missing value, list it in data.missing_in");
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

Notation Conventions::notation_of(const std::string& column) const {
  const auto found = std::ranges::find(notations, column, &DateNotation::column);
  return found == notations.end() ? Notation::kNone : found->notation;
}

std::optional<bool> only_reading(Quantity quantity, std::string_view text) {
  const bool alternative = reads(quantity, text, true);
  return alternative != reads(quantity, text, false) ? std::optional(alternative) : std::nullopt;
}

bool could_be(Quantity quantity, std::string_view text) {
  return reads(quantity, text, false) || reads(quantity, text, true);
}

void clear_missing_in(const Spelling& spelling, Block& block) {
  for (size_t i = 0; i < block.columns.size() && !spelling.missing_in.empty(); ++i) {
    const auto listed = spelling.missing_in.find(loose_name(block.columns[i].name));
    if (listed != spelling.missing_in.end()) {
      std::ranges::replace_if(
          block.columns[i].cells, [&](const Cell& cell) { return listed->second.contains(cell); },
          Cell());
    }
  }
}

/// The convention of a column whose text in `row` has two readings.
bool QuantityReader::settle(const Block& block, size_t column, size_t row,
                            Quantity quantity) const {
  const std::vector<Cell>& cells = block.columns[column].cells;
  for (const Cell& later : std::span(cells).subspan(row)) {
    if (const auto found = later.is_text() ? only_reading(quantity, later.text()) : std::nullopt) {
      return *found;
    }
  }
  const std::string_view text = cells[row].text();
  const bool is_number = quantity == Quantity::kNumber;
  const std::optional<bool> earlier = earlier_.find(block.columns[column].name, quantity);
  // A point is a decimal point, except among semicolons, which go with decimal commas.
  const bool has_point = is_number && text.find('.') != std::string::npos;
  if (has_point && (block.separator == 0 || (block.separator == ',' && earlier != true))) {
    return false;
  }
  if (is_number && spelling_.decimal_comma) {
    return *spelling_.decimal_comma;
  }
  for (const CellColumn& other : block.columns) {
    if (const std::optional<bool> alternative = evidence(other, quantity, spelling_.missing)) {
      return *alternative;
    }
  }
  if (earlier) {
    note(concat(block.source.at(block.lines[row]), ": ", quote(text),
                " has two readings, and is read as ", quote(block.columns[column].name),
                " was written in the training data"));
    return *earlier;
  }
  // A column with three decimals has them on its small numbers too.
  const auto is_whole = [](const Cell& cell) { return cell.is_text() && is_integer(cell.text()); };
  if (has_point ? block.separator != ';'
                : is_number && block.separator == ',' &&
                      (is_trained_ || std::ranges::any_of(cells, is_whole))) {
    return false;
  }
  block.fail(column, row,
             is_number
                 ? R"(is ambiguous; set data.decimal to "." or ",", whichever starts a fraction)"
                 : R"(is ambiguous; set data.date_order to "day_first" or "month_first")");
}

std::optional<bool>& QuantityReader::convention_of(const Block& block, size_t column,
                                                   Quantity quantity) {
  if (file_ != block.source.file) {
    file_ = block.source.file;
    conventions_.clear();
    clock_reader_ = {};
  }
  // Programs write the text in Parquet and JSON, mostly with a point whatever the country.
  const auto decimal_comma = block.separator == 0 ? std::nullopt : spelling_.decimal_comma;
  const auto given = quantity == Quantity::kNumber ? decimal_comma : spelling_.day_first;
  return conventions_.try_emplace({column, quantity}, given).first->second;
}

template <typename Parse>
auto QuantityReader::parse_text(const Block& block, size_t column, size_t row, Quantity quantity,
                                std::optional<bool>& convention, const Parse& parse) {
  const std::string_view text = block.columns[column].cells[row].text();
  const auto value = parse(text, convention.value_or(false));
  if (convention || value == parse(text, true)) {
    return value;
  }
  convention = settle(block, column, row, quantity);
  const std::string& name = block.columns[column].name;
  if (!earlier_.find(name, quantity) && (block.separator != 0 || quantity != Quantity::kNumber)) {
    earlier_.entries.push_back({name, quantity, *convention});
  }
  return parse(text, *convention);
}

std::vector<double> QuantityReader::numbers(const Block& block, size_t column) {
  std::optional<bool>& convention = convention_of(block, column, Quantity::kNumber);
  std::vector<double> values(block.size(), NAN);
  const std::span<const Cell> cells = block.columns[column].cells;
  for (size_t row = 0, rows = values.size(); row < rows; ++row) {
    const Cell& cell = cells[row];
    if (spelling_.missing.contains(cell)) {
      continue;
    }
    auto value = cell.is_text() ? parse_short_integer(cell.text()) : number_in(cell, false);
    if (!value && cell.is_text()) {
      value = parse_text(block, column, row, Quantity::kNumber, convention, parse_number);
    }
    if (!value) {
      refuse(block, column, row, Quantity::kNumber);
    }
    if (std::abs(*value) > std::numeric_limits<float>::max()) {
      block.fail(column, row, "is too large for float32");
    }
    values[row] = *value;
  }
  return values;
}

std::vector<Stamp> QuantityReader::stamps(const Block& block, size_t column, Quantity quantity) {
  std::optional<bool>& convention = convention_of(block, column, quantity);
  std::vector<Stamp> found(block.size());
  for (size_t row = 0; row < found.size(); ++row) {
    const Cell& cell = block.columns[column].cells[row];
    if (spelling_.missing.contains(cell)) {
      continue;
    }
    if (cell.is_moment()) {
      found[row] = cell.moment();
    } else if (const std::optional<Ticks> number = ticks_in(cell)) {
      found[row] = *number;
    } else if (const auto date =
                   cell.is_text() ? parse_text(block, column, row, quantity, convention, parse_date)
                                  : std::nullopt) {
      found[row] = *date;
    } else {
      refuse(block, column, row, quantity);
    }
  }
  return found;
}

std::vector<std::optional<Moment>> QuantityReader::dates(const Block& block, size_t column) {
  const std::vector<Stamp> found = stamps(block, column, Quantity::kDate);
  const std::string& name = block.columns[column].name;
  const NumberDates numbers(found, earlier_.notation_of(name));
  if (numbers.usual() != Notation::kNone && earlier_.notation_of(name) == Notation::kNone) {
    earlier_.notations.push_back({name, numbers.usual()});
  }
  const auto date_of = [&](Ticks number) {
    if (spelling_.is_format_1) {
      return moment_in_format_1(number);
    }
    // A small number is no date, unless its unit is so fine that it is just an early one.
    const Notation notation = numbers.notation_of(number);
    return std::abs(number) < 1e4 && notation <= Notation::kUnixSeconds
               ? std::nullopt
               : moment_of(number, notation);
  };
  std::vector<std::optional<Moment>> values(found.size());
  for (size_t row = 0; row < values.size(); ++row) {
    if (const Moment* date = std::get_if<Moment>(&found[row])) {
      values[row] = *date;
    } else if (const Ticks* number = std::get_if<Ticks>(&found[row])) {
      if (values[row] = date_of(*number); !values[row]) {
        refuse(block, column, row, Quantity::kDate);
      }
    }
  }
  return values;
}

std::vector<double> QuantityReader::times(const Block& block, size_t column) {
  const std::vector<Stamp> found = stamps(block, column, Quantity::kTime);
  const auto is_present = [](const Stamp& stamp) { return stamp.index() != 0; };
  if (clock_.kind == Clock::Kind::kUnknown && std::ranges::any_of(found, is_present)) {
    clock_ = spelling_.time_is_date == false ? Clock{Clock::Kind::kCounts} : Clock::like(found);
    clock_.kind = spelling_.time_is_date == true ? Clock::Kind::kDates : clock_.kind;
  }
  clock_reader_.look_at(found, clock_);
  std::vector<double> values(found.size(), NAN);
  for (size_t row = 0; row < values.size(); ++row) {
    const Moment* date = std::get_if<Moment>(&found[row]);
    if (!is_present(found[row])) {
      continue;
    }
    const std::optional<double> time = spelling_.is_format_1 && date != nullptr
                                           ? seconds_of(*date)
                                           : clock_reader_.read(found[row]);
    if (!time) {
      block.fail(column, row, "cannot be compared with the first training rows' times, which are ",
                 clock_.kind == Clock::Kind::kDates ? "dates" : "plain numbers",
                 "; if all the times are numbers in one unit, set data.time_is_date to false");
    }
    values[row] = *time;
  }
  return values;
}

}  // namespace sparseloom::training
