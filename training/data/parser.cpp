// The columns that are about a row as a whole. Those of features are in parse_features.cpp.
#include "training/data/parser.h"

#include <algorithm>
#include <cmath>

#include "training/data/labels.h"

namespace sparseloom::training {
namespace {

bool reads_times(const DataSpec& spec, const ParseOptions& options) {
  return (options.sightings != nullptr && spec.split_by_time) ||
         std::ranges::count(spec.features, FeatureType::kHistory, &FeatureSpec::type) > 0;
}

std::vector<std::string> as_text(const TextColumn& column) {
  std::vector<std::string> texts(column.cells.begin(), column.cells.end());
  for (std::string& text : texts) {
    if (text.ends_with(kListSeparator)) {
      text.pop_back();
      std::ranges::replace(text, kListSeparator[0], '|');
    }
  }
  return texts;
}

}  // namespace

std::vector<ColumnRequest> column_requests(const DataSpec& spec, const ParseOptions& options) {
  std::vector<ColumnRequest> list;
  const auto ask = [&](const std::string& name, const std::string& asked_by, bool needed = true) {
    if (const auto old = std::ranges::find(list, name, &ColumnRequest::name); old != list.end()) {
      old->optional &= !needed;
    } else if (!name.empty()) {
      list.push_back({name, asked_by, !needed});
    }
  };
  const bool learning = options.sightings != nullptr;
  for (const FeatureSpec& feature : spec.features) {
    const bool needed = std::ranges::count(options.optional_features, feature.info.name) == 0;
    for (const std::string& column : feature.columns) {
      ask(column, feature.path, needed && (learning || feature.type != FeatureType::kHistory));
    }
    ask(feature.weights_column, feature.path + ".weights", needed);
    ask(feature.user_column, feature.path + ".user");
  }
  ask(spec.label.column, "data.label", options.labels);
  ask(spec.weight_column, "data.weight", options.labels);
  ask(spec.split_column, "data.split", learning);
  ask(spec.time_column, "data.time", reads_times(spec, options));
  ask(spec.graph ? spec.graph->node : "", "data.graph.node");
  for (const std::string& column : options.copy_columns) {
    if (column.empty()) {
      throw UserError("the name of a column to copy is empty");
    }
    ask(column, "a column to copy");
  }
  return list;
}

RowParser::RowParser(const Encoding& encoding, const std::vector<std::string>& paths,
                     ParseOptions options)
    : encoding_(encoding),
      spec_(encoding.spec),
      options_(std::move(options)),
      name_(paths.front()),
      requests_(column_requests(spec_, options_)),
      quantities_(spec_.spelling, encoding.conventions),
      blocks_([reader = std::make_shared<TableReader>(paths, spec_.files, requests_)] {
        return reader->next();
      }) {}

bool RowParser::reads_labels() const { return options_.labels && !spec_.label.column.empty(); }

bool RowParser::reads_splits() const {
  return !spec_.split_column.empty() && (options_.sightings != nullptr || spec_.graph);
}

size_t RowParser::position(const std::string& column) const {
  return std::ranges::find(requests_, column, &ColumnRequest::name) - requests_.begin();
}

std::optional<Rows> RowParser::next() {
  while (std::optional<Block> block = blocks_.next()) {
    std::vector<std::vector<std::string>> copied;
    copied.reserve(options_.copy_columns.size());
    for (const std::string& name : options_.copy_columns) {
      copied.push_back(as_text(block->columns[position(name)]));
    }
    spec_.spelling.clear_missing_in(*block);
    if (reads_labels() && !spec_.graph) {
      skip_unlabeled(*block);
    }
    if (block->size() == 0) {
      continue;
    }
    if (!options_.optional_features.empty()) {
      for (TextColumn& column : block->columns) {
        column.cells.resize(block->size());
      }
    }
    Rows rows{.size = std::ssize(block->lines), .lines = block->lines, .source = block->source};
    rows.copied = std::move(copied);
    for (const FeatureSpec& feature : spec_.features) {
      rows.features.push_back(parse_feature(*block, feature));
    }
    if (reads_labels()) {
      rows.labels = parse_labels(*block);
    }
    if (options_.labels && !spec_.weight_column.empty()) {
      rows.weights = parse_weights(*block);
    }
    if (reads_times(spec_, options_)) {
      rows.times = parse_present(*block, spec_.time_column, Quantity::kTime);
    }
    rows.splits = parse_splits(*block);
    for (size_t row = 0; row < rows.labels.size(); ++row) {
      if (std::isnan(rows.labels[row])) {
        if (reads_splits() && options_.sightings != nullptr && rows.splits[row] != kNoSplit &&
            !spec_.label.skip_unlabeled) {
          block->fail(position(spec_.label.column), row,
                      "is no label, but the node is in a split; set data.skip_unlabeled to true "
                      "to leave such nodes out of the loss");
        }
        rows.splits[row] = kNoSplit;
      }
    }
    if (spec_.graph) {
      parse_nodes(*block);
    }
    return rows;
  }
  write_notes();
  return std::nullopt;
}

void RowParser::skip_unlabeled(Block& block) {
  const size_t column = position(spec_.label.column);
  std::vector<bool> drop;
  for (const std::string_view cell : block.columns[column].cells) {
    drop.push_back(spec_.spelling.missing.contains(cell));
    if (drop.back() && !spec_.label.skip_unlabeled) {
      block.fail(column, drop.size() - 1,
                 "is no label; set data.skip_unlabeled to true to skip such rows",
                 cell.empty() ? "" : ", or data.missing to the spellings that mean no value");
    }
  }
  if (const int64_t count = std::count(drop.begin(), drop.end(), true); count > 0) {
    skipped_ += count;
    block.drop_rows(drop);
  }
}

std::vector<double> RowParser::parse_labels(const Block& block) {
  const size_t column = position(spec_.label.column);
  if (spec_.label.has_classes()) {
    std::vector<double> labels(block.size(), NAN);
    for (size_t row = 0; row < labels.size(); ++row) {
      if (!spec_.spelling.missing.contains(block.columns[column].cells[row])) {
        labels[row] = parse_class(block, column, row);
      }
    }
    return labels;
  }
  std::vector<double> labels = quantities_.read(block, column, Quantity::kNumber);
  if (spec_.label.threshold) {
    for (double& label : labels) {
      label = std::isnan(label) ? label : static_cast<double>(label >= *spec_.label.threshold);
    }
  }
  return labels;
}

int32_t RowParser::parse_class(const Block& block, size_t column, size_t row) {
  const std::string_view name =
      class_name(block.columns[column].cells[row], spec_.label.task, spec_.spelling.missing);
  if (options_.sightings == nullptr) {
    const int32_t index = encoding_.classes.find(name);
    if (index == Vocabulary::kUnknown) {
      block.fail(column, row, "is a label that training never saw",
                 suggest(name, encoding_.schema.classes));
    }
    return index;
  }
  Vocabulary& classes = options_.sightings->classes;
  const int32_t index = classes.add(name);
  if (index == 2 && spec_.label.task != Task::kMulticlass) {
    block.fail(column, row, "is a third label, after ", quote(classes[0]), " and ",
               quote(classes[1]),
               "; set data.threshold, or use the loss cross_entropy or mean_squared_error");
  }
  if (index == kMaxClasses) {
    block.fail(column, row, "is past the limit of ", kMaxClasses, " classes");
  }
  return index;
}

std::vector<double> RowParser::parse_present(const Block& block, const std::string& column,
                                             Quantity type) {
  std::vector<double> values = quantities_.read(block, position(column), type);
  const auto missing = std::ranges::find_if(values, [](double value) { return std::isnan(value); });
  if (missing != values.end()) {
    block.fail(position(column), missing - values.begin(), "is not allowed; every row needs a ",
               type == Quantity::kTime ? "time" : "weight");
  }
  return values;
}

std::vector<float> RowParser::parse_weights(const Block& block) {
  std::vector<float> weights;
  for (const double weight : parse_present(block, spec_.weight_column, Quantity::kNumber)) {
    if (weight < 0) {
      block.fail(position(spec_.weight_column), weights.size(), "is a negative weight");
    }
    weights.push_back(static_cast<float>(weight));
  }
  return weights;
}

std::vector<Split> RowParser::parse_splits(const Block& block) const {
  std::vector<Split> splits(block.size(),
                            options_.sightings != nullptr ? Split::kTrain : Split::kTest);
  if (!reads_splits()) {
    return splits;
  }
  const size_t column = position(spec_.split_column);
  for (size_t row = 0; row < block.columns[column].cells.size(); ++row) {
    const std::string_view cell = block.columns[column].cells[row];
    const auto split = spec_.spelling.missing.contains(cell) ? kNoSplit : parse_split(cell);
    if (!split || (split == kNoSplit && !spec_.graph)) {
      block.fail(column, row, "is not train, valid or test");
    }
    splits[row] = *split;
  }
  return splits;
}

void RowParser::parse_nodes(const Block& block) {
  if (spec_.graph->node.empty()) {
    for (size_t row = 0; row < block.size(); ++row) {
      nodes_.add(std::to_string(nodes_.size()));
    }
    return;
  }
  const IdSpan ids = single_ids(block, spec_.graph->node);
  for (size_t row = 0; row < ids.size(); ++row) {
    const int32_t expected = nodes_.size();
    if (ids[row].empty() || nodes_.add(ids[row]) != expected) {
      block.fail(position(spec_.graph->node), row,
                 ids[row].empty() ? "is no node id" : "is the id of an earlier node too");
    }
  }
}

void RowParser::write_notes() const {
  if (skipped_ > 0) {
    note(concat(name_, ": skipped ", skipped_, skipped_ == 1 ? " row" : " rows", " with no label"));
  }
  int64_t total = 0;
  std::string counts;
  for (const auto& [feature, count] : unseen_) {
    total += count;
    counts += concat(counts.empty() ? "" : ", ", feature, " ", count);
  }
  if (total > 0) {
    note(concat(name_, ": ", total, total == 1 ? " id was" : " ids were",
                " unseen in training, or below min_count (", counts, ")"));
  }
}

}  // namespace sparseloom::training
