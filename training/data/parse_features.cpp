#include <algorithm>
#include <cmath>
#include <limits>

#include "training/data/parser.h"
#include "training/data/statistics.h"
#include "training/io/values/date.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// Calls visit() on each element of the bag in a cell, but for empty ones.
template <typename Visit>
void for_each_element(const Cell& cell, const FeatureSpec& feature, const MissingValues& missing,
                      const Visit& visit) {
  const auto visit_filled = [&](const auto& element) {
    if (!element.empty()) {
      visit(Cell(element));
    }
  };
  if (cell.is_list()) {
    std::ranges::for_each(cell.elements(), visit_filled);
  } else if (missing.contains(cell)) {
    return;
  } else if (!cell.is_text()) {
    visit(cell);
  } else if (feature.finds_brackets && is_bracketed(cell.text())) {
    for_each_bracketed(cell.text(), separator_in_brackets(cell.text()), visit_filled);
  } else if (feature.brackets && is_bracketed(cell.text())) {
    for_each_bracketed(cell.text(), feature.separator, visit_filled);
  } else {
    for_each_part(cell.text(), feature.separator, visit_filled);
  }
}

float parse_id_weight(const Cell& cell, const Spelling& spelling, const Block& block, size_t column,
                      size_t row) {
  const auto weight = number_in(cell, block.separator != 0 && spelling.decimal_comma == true);
  const bool is_ambiguous = !spelling.decimal_comma && !spelling.is_format_1 && cell.is_text() &&
                            cell.text().find(',') != std::string_view::npos;
  if (!weight || is_ambiguous || std::abs(*weight) > std::numeric_limits<float>::max()) {
    block.fail(
        column, row, "has the weight ", quote(cell.spelled()),
        is_ambiguous ? ", whose comma needs data.decimal" : ", which is not a finite number");
  }
  return static_cast<float>(*weight);
}

}  // namespace

Column RowParser::parse_feature(const Block& block, const FeatureSpec& feature) {
  switch (feature.type) {
    case FeatureType::kId:  // A list column makes it a bag.
    case FeatureType::kBag:
      return feature.info.kind == FeatureKind::kBag ? parse_bags(block, feature)
                                                    : parse_ids(block, feature);
    case FeatureType::kCross:
      return parse_cross(block, feature);
    case FeatureType::kDate:
      return parse_dates(block, feature);
    case FeatureType::kHistory:
      return parse_history(block, feature);
    default:
      return feature.vector_length > 0 ? parse_vectors(block, feature)
                                       : parse_numbers(block, feature);
  }
}

std::vector<int32_t> RowParser::look_up(const FeatureSpec& feature, IdSpan ids) {
  const int64_t table = feature.info.table;
  const bool hashed = spec_.tables[table].hash_buckets > 0;
  if (options_.sightings != nullptr && !hashed) {
    return options_.sightings->ids[table].add_all(ids);
  }
  std::vector<int32_t> rows = encoding_.rows_of(table, ids);
  const bool is_optional = std::ranges::count(options_.optional_features, feature.info.name) > 0;
  if (const int64_t unseen = hashed || is_optional ? 0 : std::ranges::count(rows, 0); unseen > 0) {
    unseen_[feature.info.name] += unseen;
  }
  return rows;
}

RowParser::IdList RowParser::single_ids(const Block& block, const std::string& column) {
  const CellColumn& values = block.columns[id_position(column)];
  if (values.is_list) {
    throw UserError(block.source.file, ", column ", quote(column),
                    R"(: holds lists, which only a feature of "type": "bag" can read)");
  }
  return ids_->of(values.cells);
}

Column RowParser::parse_ids(const Block& block, const FeatureSpec& feature) {
  const int64_t table = feature.info.table;
  const auto& [name, is_list, cells] = block.columns[id_position(feature.columns[0])];
  // A text that is among the ids already has their spelling, so only the others need a look.
  if (options_.sightings != nullptr && spec_.tables[table].hash_buckets == 0 &&
      ids_keep_their_spelling_ && !is_list &&
      std::ranges::all_of(cells, [](const Cell& cell) { return cell.is_text(); })) {
    const auto respell = [&](std::string_view text) { return ids_->of(text); };
    return {.ids = options_.sightings->ids[table].add_all(cells, respell)};
  }
  return {.ids = look_up(feature, single_ids(block, feature.columns[0]))};
}

Column RowParser::parse_bags(const Block& block, const FeatureSpec& feature) {
  const Spelling& spelling = spec_.spelling;
  const size_t column = id_position(feature.columns[0]);
  const bool has_weights_column = !feature.weights_column.empty();
  const size_t weights_column = has_weights_column ? position(feature.weights_column) : 0;
  Column bags{.offsets = {0}};
  IdList ids;
  for (size_t row = 0; row < block.size(); ++row) {
    for_each_element(block.columns[column].cells[row], feature, spelling.missing_ids, [&](Cell id) {
      if (!feature.weight_separator.empty()) {
        const std::string_view text = id.is_text() ? id.text() : "";
        Cell weight = Cell::of_integer(1);
        if (const size_t at = text.rfind(feature.weight_separator); at != text.npos) {
          weight = Cell(trim(text.substr(at + feature.weight_separator.size())));
          id = Cell(trim(text.substr(0, at)));
        }
        bags.weights.push_back(parse_id_weight(weight, spelling, block, column, row));
      }
      ids.push_back(ids_->of(id));
    });
    if (has_weights_column) {
      const Cell& weights = block.columns[weights_column].cells[row];
      for_each_element(weights, feature, spelling.missing, [&](const Cell& weight) {
        bags.weights.push_back(parse_id_weight(weight, spelling, block, weights_column, row));
      });
      if (bags.weights.size() != ids.size()) {
        block.fail(weights_column, row, "has ", bags.weights.size() - bags.offsets.back(),
                   " weights for ", ids.size() - bags.offsets.back(), " ids");
      }
    }
    bags.offsets.push_back(std::ssize(ids));
  }
  bags.ids = look_up(feature, ids);
  return bags;
}

Column RowParser::parse_cross(const Block& block, const FeatureSpec& feature) {
  std::vector<IdList> parts;
  parts.reserve(feature.columns.size());
  for (const std::string& column : feature.columns) {
    parts.push_back(single_ids(block, column));
  }
  Arena arena;
  IdList crossed;
  std::string id;
  for (size_t row = 0; row < block.size(); ++row) {
    id.clear();
    for (const IdList& part : parts) {
      id.append(&part == parts.data() ? "" : "×").append(part[row]);
    }
    crossed.push_back(arena.keep(id));
  }
  return {.ids = look_up(feature, crossed)};
}

/// A bag of ids such as "weekday=3", empty for a missing date.
Column RowParser::parse_dates(const Block& block, const FeatureSpec& feature) {
  Column bags{.offsets = {0}};
  Arena arena;
  IdList ids;
  std::string id;
  for (const std::optional<Moment>& date : quantities_.dates(block, position(feature.columns[0]))) {
    for (size_t part = 0; date && part < feature.date_parts.size(); ++part) {
      const int64_t seconds = floor_divide(date->microseconds, kMicroseconds) +
                              (feature.has_local_clock ? date->offset_seconds : 0);
      const std::string& name = feature.date_parts[part];
      id.assign(name).append("=").append(std::to_string(date_part(seconds, name)));
      ids.push_back(arena.keep(id));
    }
    bags.offsets.push_back(std::ssize(ids));
  }
  bags.ids = look_up(feature, ids);
  return bags;
}

std::vector<uint64_t> RowParser::parse_keys(const Block& block, const std::string& column) {
  std::vector<uint64_t> users(block.size());
  std::ranges::transform(single_ids(block, column), users.begin(), user_key);
  return users;
}

/// The row's user and, while learning, its item, which is empty if it is missing.
Column RowParser::parse_history(const Block& block, const FeatureSpec& feature) {
  Column column{.users = parse_keys(block, feature.user_column)};
  if (options_.sightings != nullptr) {
    IdList items;
    column.offsets = {0};
    for (const std::string_view item : single_ids(block, feature.columns[0])) {
      if (!item.empty()) {
        items.push_back(item);
      }
      column.offsets.push_back(std::ssize(items));
    }
    column.ids = look_up(feature, items);
  }
  return column;
}

Column RowParser::parse_numbers(const Block& block, const FeatureSpec& feature) {
  const size_t width = feature.columns.size();
  Column column{.raw_numbers = std::vector<double>(block.size() * width)};
  for (size_t i = 0; i < width; ++i) {
    auto values = quantities_.numbers(block, position(feature.columns[i]));
    if (feature.logarithm) {
      take_signed_logs(values);
    }
    for (size_t row = 0; row < values.size(); ++row) {
      column.raw_numbers[row * width + i] = values[row];
    }
  }
  return column;
}

/// A missing vector is so many missing numbers.
Column RowParser::parse_vectors(const Block& block, const FeatureSpec& feature) {
  const size_t column = position(feature.columns[0]);
  const Spelling& spelling = spec_.spelling;
  std::vector<double> numbers;
  for (size_t row = 0; row < block.size(); ++row) {
    const auto add = [&](const auto& given) {
      const Cell element(given);
      const std::optional<double> number =
          spelling.missing.contains(element)
              ? std::optional<double>(NAN)
              : number_in(element, block.separator != 0 && spelling.decimal_comma == true);
      if (!number || std::isinf(*number)) {
        block.fail(column, row, "has ", quote(element.spelled()), ", which is not a finite number");
      }
      numbers.push_back(*number);
    };
    const size_t start = numbers.size();
    if (const Cell& cell = block.columns[column].cells[row]; cell.is_list()) {
      std::ranges::for_each(cell.elements(), add);
    } else if (cell.is_text() && is_bracketed(cell.text())) {
      for_each_bracketed(cell.text(), separator_in_brackets(cell.text()),
                         [&](std::string_view part) { part.empty() ? void() : add(part); });
    } else if (!spelling.missing.contains(cell)) {
      cell.is_text() ? for_each_part(cell.text(), feature.separator, add) : add(cell);
    }
    const size_t found = numbers.size() - start;
    if (found != 0 && found != feature.number_count()) {
      block.fail(column, row, "has ", found, " numbers, but ", feature.path, ".length is ",
                 feature.vector_length);
    }
    numbers.resize(start + feature.number_count(), NAN);
  }
  if (feature.logarithm) {
    take_signed_logs(numbers);
  }
  return {.raw_numbers = std::move(numbers)};
}

}  // namespace sparseloom::training
