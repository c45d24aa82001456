#include <algorithm>
#include <cmath>
#include <limits>

#include "training/data/files/formats.h"
#include "training/data/parser.h"
#include "training/data/statistics.h"
#include "training/data/values/date.h"
#include "training/data/values/number.h"

namespace sparseloom::training {
namespace {

/// Calls visit() on each element of the bag in a cell.
template <typename Visit>
void for_each_element(std::string_view cell, const FeatureSpec& feature,
                      const MissingValues& missing, const Visit& visit) {
  if (cell.ends_with(kListSeparator)) {
    for_each_part(cell.substr(0, cell.size() - 1), kListSeparator, visit);
  } else if (feature.brackets && is_bracketed(cell)) {
    for_each_bracketed(cell, feature.separator, visit);
  } else if (!missing.contains(cell)) {
    for_each_part(cell, feature.separator, visit);
  }
}

float parse_id_weight(std::string_view text, const Spelling& spelling, const Block& block,
                      size_t column, size_t row) {
  const auto weight = parse_number(text, block.separator != 0 && spelling.decimal_comma == true);
  if (!weight || std::abs(*weight) > std::numeric_limits<float>::max()) {
    block.fail(column, row, "has the weight ", quote(text), ", which is not a finite number");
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
      return parse_numbers(block, feature);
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

RowParser::IdSpan RowParser::single_ids(const Block& block, const std::string& column) {
  const TextColumn& text = block.columns[position(column)];
  if (text.is_list) {
    throw UserError(block.source.file, ", column ", quote(column),
                    R"(: holds lists, which only a feature of "type": "bag" can read)");
  }
  return spec_.spelling.missing.ids(text.cells, respelled_ids_);
}

Column RowParser::parse_ids(const Block& block, const FeatureSpec& feature) {
  return {.ids = look_up(feature, single_ids(block, feature.columns[0]))};
}

Column RowParser::parse_bags(const Block& block, const FeatureSpec& feature) {
  const MissingValues& missing = spec_.spelling.missing;
  const size_t column = position(feature.columns[0]);
  const size_t weights_column = position(feature.weights_column);
  Column bags{.offsets = {0}};
  Ids ids;
  for (size_t row = 0; row < block.size(); ++row) {
    for_each_element(block.columns[column].cells[row], feature, missing, [&](std::string_view id) {
      if (id.empty()) {
        return;
      }
      if (!feature.weight_separator.empty()) {
        const size_t at = id.rfind(feature.weight_separator);
        const auto weight = at == id.npos ? "1" : id.substr(at + feature.weight_separator.size());
        bags.weights.push_back(parse_id_weight(trim(weight), spec_.spelling, block, column, row));
        id = trim(id.substr(0, at));
      }
      ids.push_back(missing.id(id));
    });
    if (!feature.weights_column.empty()) {
      for_each_element(block.columns[weights_column].cells[row], feature, missing, [&](auto text) {
        if (!text.empty()) {
          bags.weights.push_back(parse_id_weight(text, spec_.spelling, block, weights_column, row));
        }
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
  std::vector<Ids> parts;
  parts.reserve(feature.columns.size());
  for (const std::string& column : feature.columns) {
    const IdSpan ids = single_ids(block, column);
    parts.emplace_back(ids.begin(), ids.end());
  }
  CellStore crossed;
  for (size_t row = 0; row < block.size(); ++row) {
    for (const Ids& part : parts) {
      crossed.text.append(&part == parts.data() ? "" : "×").append(part[row]);
    }
    crossed.end_cell();
  }
  return {.ids = look_up(feature, crossed.cells())};
}

/// A bag of ids such as "weekday=3", empty for a missing date.
Column RowParser::parse_dates(const Block& block, const FeatureSpec& feature) {
  Column bags{.offsets = {0}};
  CellStore ids;
  for (const double date : quantities_.read(block, position(feature.columns[0]), Quantity::kDate)) {
    for (const std::string& part : feature.date_parts) {
      if (!std::isnan(date)) {
        ids.text.append(part).append("=").append(std::to_string(date_part(date, part)));
        ids.end_cell();
      }
    }
    bags.offsets.push_back(std::ssize(ids.ends));
  }
  bags.ids = look_up(feature, ids.cells());
  return bags;
}

/// The row's user and, while learning, its item. Both are 0 or empty where they are missing.
Column RowParser::parse_history(const Block& block, const FeatureSpec& feature) {
  Column column;
  for (const std::string_view user : single_ids(block, feature.user_column)) {
    column.users.push_back(user.empty() ? 0 : hash_bytes(user));
  }
  if (options_.sightings != nullptr) {
    Ids items;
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
    auto values = quantities_.read(block, position(feature.columns[i]), Quantity::kNumber);
    if (feature.logarithm) {
      take_signed_logs(values);
    }
    for (size_t row = 0; row < values.size(); ++row) {
      column.raw_numbers[row * width + i] = values[row];
    }
  }
  return column;
}

}  // namespace sparseloom::training
