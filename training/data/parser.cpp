// The columns that are about a row as a whole. Those of features are in parse_features.cpp.
#include "training/data/parser.h"

#include <algorithm>
#include <cmath>

namespace sparseloom::training {
namespace {

bool has_history(const DataSpec& spec) {
  return std::ranges::count(spec.features, FeatureType::kHistory, &FeatureSpec::type) > 0;
}

bool reads_times(const DataSpec& spec, const ParseOptions& options) {
  return (options.role == FileRole::kTraining && spec.split_by_time) || has_history(spec);
}

/// Collects requests, one for each column and form.
class Requests {
 public:
  enum Need { kUnread, kIfPresent, kRequired };

  std::vector<ColumnRequest> list;

  void ask(const std::string& name, const std::string& asked_by, Need need, bool as_text = false) {
    if (name.empty()) {
      return;
    }
    const auto [entry, is_new] = positions_.try_emplace({name, as_text}, list.size());
    if (is_new) {
      list.push_back({name, asked_by, /*optional=*/true, as_text, /*is_read=*/false});
    }
    list[entry->second].optional &= need != kRequired;
    list[entry->second].is_read |= need != kUnread;
  }

 private:
  std::map<std::pair<std::string, bool>, size_t> positions_;
};

BlockSource blocks_of(const Input& input, const DataSpec& spec, const ParseOptions& options) {
  return [reader = std::make_shared<TableReader>(input, spec.file_options(options.encoding),
                                                 column_requests(spec, options))] {
    return reader->next();
  };
}

}  // namespace

std::vector<ColumnRequest> column_requests(const DataSpec& spec, const ParseOptions& options) {
  Requests requests;
  const auto only_if = [](bool is_needed) {
    return is_needed ? Requests::kRequired : Requests::kUnread;
  };
  const bool ids_as_text = spec.spelling.is_format_1;
  if (options.side != Side::kRow) {
    const PartySpec& party = spec.log.value().of(options.side);
    requests.ask(party.column, concat("data.log.", party.name, "_key"), Requests::kRequired);
  }
  for (const FeatureSpec& feature : spec.features) {
    if (feature.info.side != options.side) {
      continue;
    }
    const bool is_optional = std::ranges::count(options.optional_features, feature.info.name) > 0;
    const auto need = feature.type == FeatureType::kHistory ? only_if(options.sightings != nullptr)
                      : is_optional                         ? Requests::kIfPresent
                                                            : Requests::kRequired;
    for (const std::string& column : feature.columns) {
      requests.ask(column, feature.path, need, ids_as_text && feature.reads_ids());
    }
    requests.ask(feature.weights_column, feature.path + ".weights", need);
    if (feature.type == FeatureType::kHistory) {
      requests.ask(feature.user_column, feature.path + ".user", Requests::kRequired, ids_as_text);
    } else {
      requests.ask(feature.user_column, "data.user", only_if(options.sightings != nullptr));
    }
  }
  if (options.side != Side::kRow) {
    return std::move(requests.list);
  }
  if (spec.log) {
    requests.ask(spec.log->users.column, "data.log.user", Requests::kRequired);
    requests.ask(spec.log->items.column, "data.log.item", Requests::kRequired);
  }
  requests.ask(spec.label.column, "data.label", only_if(options.labels),
               ids_as_text && spec.label.has_classes());
  requests.ask(spec.weight_column, "data.weight", only_if(options.labels));
  requests.ask(spec.group_column, "data.group", only_if(options.labels), ids_as_text);
  requests.ask(spec.split_column, "data.split",
               options.labels && options.role != FileRole::kTraining ? Requests::kIfPresent
                                                                     : only_if(options.labels));
  requests.ask(spec.time_column, "data.time", only_if(reads_times(spec, options)));
  requests.ask(spec.graph ? spec.graph->node : "", "data.graph.node", Requests::kRequired,
               ids_as_text);
  for (const std::string& column : options.copy_columns) {
    if (column.empty()) {
      throw UserError("the name of a column to copy is empty");
    }
    requests.ask(column, "a column to copy", Requests::kRequired, /*as_text=*/true);
  }
  return std::move(requests.list);
}

RowParser::RowParser(const Encoding& encoding, const Input& input, const ParseOptions& options)
    : RowParser(encoding, input.name(), options, blocks_of(input, encoding.spec, options),
                input.is_long()) {}

RowParser::RowParser(const Encoding& encoding, std::string name, ParseOptions options,
                     BlockSource blocks, bool reads_ahead)
    : encoding_(encoding),
      spec_(encoding.spec),
      options_(std::move(options)),
      name_(std::move(name)),
      requests_(column_requests(spec_, options_)),
      quantities_(spec_.spelling,
                  options_.sightings != nullptr && !encoding.has_former
                      ? std::nullopt
                      : std::optional(encoding.conventions),
                  encoding.clock),
      blocks_(std::move(blocks), reads_ahead) {
  for (const ColumnRequest& request : requests_) {
    positions_.emplace(std::pair(request.name, request.as_text), positions_.size());
  }
}

bool RowParser::reads_labels() const { return options_.labels && !spec_.label.column.empty(); }

size_t RowParser::position(const std::string& column, bool as_text) const {
  return positions_.at({column, as_text});
}

size_t RowParser::id_position(const std::string& column) const {
  return position(column, spec_.spelling.is_format_1);
}

std::optional<Rows> RowParser::next() {
  const bool is_limited = options_.role != FileRole::kNew;
  for (std::optional<Block> block;
       (!is_limited || rows_read_ < spec_.max_rows) && (block = blocks_.next());) {
    if (is_limited) {
      take_sample(*block);
    }
    std::vector<std::vector<std::string>> copied;
    for (const std::string& name : options_.copy_columns) {
      std::ranges::transform(block->columns[position(name, /*as_text=*/true)].cells,
                             std::back_inserter(copied.emplace_back()), &Cell::spelled);
    }
    clear_missing_in(spec_.spelling, *block);
    if (options_.labels && !spec_.graph) {
      skip_rows(*block);
    }
    if (block->size() == 0) {
      continue;
    }
    if (!options_.optional_features.empty()) {
      for (CellColumn& column : block->columns) {
        column.cells.resize(block->size());
      }
    }
    Rows rows = parse_rows(*block);
    rows.copied = std::move(copied);
    return rows;
  }
  write_notes();
  return std::nullopt;
}

Rows RowParser::parse_rows(const Block& block) {
  ids_.emplace(spec_.spelling, block.separator);
  ids_keep_their_spelling_ &= ids_->keeps_own_results();
  Rows rows{.size = std::ssize(block.lines), .lines = block.lines, .source = block.source};
  for (const FeatureSpec& feature : spec_.features) {
    rows.features.push_back(feature.info.side == options_.side ? parse_feature(block, feature)
                                                               : Column());
    if (feature.type == FeatureType::kId && !feature.user_column.empty() &&
        options_.sightings != nullptr) {
      rows.features.back().users = parse_keys(block, feature.user_column);
    }
  }
  if (reads_labels()) {
    rows.labels = parse_labels(block);
  }
  if (options_.labels && !spec_.weight_column.empty()) {
    rows.weights = parse_weights(block);
  }
  if (options_.labels && !spec_.group_column.empty()) {
    rows.groups = parse_keys(block, spec_.group_column);
  }
  if (reads_times(spec_, options_)) {
    rows.times = parse_times(block);
  }
  rows.splits = parse_splits(block);
  if (spec_.graph) {
    parse_nodes(block, rows);
  }
  return rows;
}

void RowParser::skip(Block& block, const char* which,
                     const std::function<bool(size_t)>& is_skipped) {
  std::vector<bool> drop(block.size());
  int64_t count = 0;
  for (size_t row = 0; row < block.size(); ++row) {
    if (is_skipped(row)) {
      drop[row] = true;
      ++count;
    }
  }
  if (count > 0) {
    skipped_[which] += count;
    block.drop_rows(drop);
  }
}

void RowParser::take_sample(Block& block) {
  const int64_t first = std::exchange(rows_read_, rows_read_ + std::ssize(block.lines));
  const double share = options_.role == FileRole::kTraining ? spec_.sample : 1;
  if (share < 1 || rows_read_ > spec_.max_rows) {
    skip(block, "outside the sample", [&](size_t row) {
      const int64_t number = first + static_cast<int64_t>(row);
      return number >= spec_.max_rows ||
             static_cast<double>(Random(~spec_.seed, number).next()) * 0x1p-64 > share;
    });
  }
}

void RowParser::skip_rows(Block& block) {
  if (!spec_.weight_column.empty() && !spec_.spelling.is_format_1) {
    const std::vector<double> weights = quantities_.numbers(block, position(spec_.weight_column));
    skip(block, "of weight 0", [&](size_t row) { return weights[row] == 0; });
  }
  if (spec_.skip_unsplit) {
    const std::vector<Split> splits = parse_splits(block);
    skip(block, "in no split", [&](size_t row) { return splits[row] == kNoSplit; });
  }
  if (reads_labels()) {
    const size_t column = label_position();
    skip(block, "with no label", [&](size_t row) {
      const bool is_missing = !has_label(block.columns[column].cells[row]);
      if (is_missing && !spec_.label.skip_unlabeled) {
        block.fail(column, row, "is no label; set data.skip_unlabeled to true to skip such rows");
      }
      return is_missing;
    });
  }
}

size_t RowParser::label_position() const {
  return spec_.label.has_classes() ? id_position(spec_.label.column) : position(spec_.label.column);
}

bool RowParser::has_label(const Cell& cell) const {
  const Spelling& spelling = spec_.spelling;
  return !(spec_.label.has_classes() ? spelling.missing_ids : spelling.missing).contains(cell);
}

std::vector<double> RowParser::parse_labels(const Block& block) {
  const size_t column = label_position();
  if (block.columns[column].is_list) {
    throw UserError(block.source.file, ", column ", quote(spec_.label.column),
                    ": holds lists, but a row has one label");
  }
  if (spec_.label.has_classes()) {
    std::vector<double> labels(block.size(), NAN);
    for (size_t row = 0; row < labels.size(); ++row) {
      if (has_label(block.columns[column].cells[row])) {
        labels[row] = parse_class(block, column, row);
      }
    }
    return labels;
  }
  std::vector<double> labels = quantities_.numbers(block, column);
  if (spec_.label.threshold) {
    for (double& label : labels) {
      label = std::isnan(label) ? label : static_cast<double>(label >= *spec_.label.threshold);
    }
  }
  return labels;
}

int32_t RowParser::parse_class(const Block& block, size_t column, size_t row) {
  const std::string_view id = ids_->of(block.columns[column].cells[row]);
  if (options_.sightings == nullptr || encoding_.has_former) {
    const int32_t index = find_class(encoding_.classes, id, spec_.label.task);
    if (index == Vocabulary::kUnknown) {
      block.fail(column, row, "is a label that training never saw",
                 suggest(id, encoding_.schema.classes));
    }
    return options_.sightings == nullptr ? index
                                         : options_.sightings->labels.add(encoding_.classes[index]);
  }
  ClassFinder& labels = options_.sightings->labels;
  const int32_t index = labels.add(id);
  if (index == 2 && spec_.label.task != Task::kMulticlass) {
    block.fail(column, row, "is a third label, after ", quote(labels.classes()[0]), " and ",
               quote(labels.classes()[1]), "; if one stands for no label, list it in ",
               "data.missing_in; else set data.threshold, or use the loss cross_entropy or ",
               "mean_squared_error");
  }
  if (index == kMaxClasses) {
    block.fail(column, row, "is past the limit of ", kMaxClasses, " classes");
  }
  return index;
}

std::vector<double> RowParser::parse_times(const Block& block) {
  const size_t column = position(spec_.time_column);
  std::vector<double> times = quantities_.times(block, column);
  for (size_t row = 0; row < times.size(); ++row) {
    if (std::isnan(times[row]) && has_history(spec_)) {
      block.fail(column, row, "is not allowed; for a history, every row needs a time");
    }
  }
  return times;
}

std::vector<float> RowParser::parse_weights(const Block& block) {
  const size_t column = position(spec_.weight_column);
  std::vector<float> weights;
  for (const double weight : quantities_.numbers(block, column)) {
    if (!(weight >= 0)) {
      block.fail(column, weights.size(),
                 weight < 0 ? "is a negative weight" : "is not allowed; every row needs a weight");
    }
    weights.push_back(static_cast<float>(weight));
  }
  return weights;
}

std::vector<Split> RowParser::parse_splits(const Block& block) {
  std::vector<Split> splits(block.size(),
                            options_.role == FileRole::kTraining ? Split::kTrain : Split::kTest);
  if (spec_.split_column.empty() || !options_.labels) {
    return splits;
  }
  const size_t column = position(spec_.split_column);
  const std::vector<Cell>& cells = block.columns[column].cells;
  has_splits_ |= !cells.empty();
  for (size_t row = 0; row < cells.size(); ++row) {
    const std::optional<Split> split =
        spec_.spelling.missing.contains(cells[row]) ? kNoSplit : parse_split(cells[row].spelled());
    if (options_.role == FileRole::kHeldOut) {
      if (split == Split::kTrain && !spec_.spelling.is_format_1) {
        block.fail(column, row, "marks a training row, in a file that is held out");
      }
    } else if (!split || (split == kNoSplit && !spec_.graph && !spec_.skip_unsplit)) {
      block.fail(column, row, "is not train, valid or test",
                 split ? "; set data.skip_unsplit to true to skip such rows" : "");
    } else {
      const bool joins = spec_.trains_on_valid && options_.role == FileRole::kTraining;
      splits[row] = joins && split == Split::kValid ? Split::kTrain : *split;
    }
  }
  return splits;
}

/// No node can be skipped, since edges name it. One that is not to be scored is in no split.
void RowParser::parse_nodes(const Block& block, Rows& rows) {
  for (size_t row = 0; row < rows.labels.size(); ++row) {
    const bool is_weightless =
        !rows.weights.empty() && rows.weights[row] == 0 && !spec_.spelling.is_format_1;
    if (!is_weightless && !std::isnan(rows.labels[row])) {
      continue;
    }
    if (!is_weightless && has_splits_ && options_.role == FileRole::kTraining &&
        rows.splits[row] != kNoSplit && !spec_.label.skip_unlabeled) {
      block.fail(label_position(), row,
                 "is no label, but the node is in a split; set data.skip_unlabeled to true to "
                 "leave such nodes out of the loss");
    }
    rows.splits[row] = kNoSplit;
  }
  if (spec_.graph->node.empty()) {
    for (size_t row = 0; row < block.size(); ++row) {
      nodes_.add(std::to_string(nodes_.size()));
    }
    return;
  }
  const IdList ids = single_ids(block, spec_.graph->node);
  for (size_t row = 0; row < ids.size(); ++row) {
    const int32_t expected = nodes_.size();
    if (ids[row].empty() || nodes_.add(ids[row]) != expected) {
      block.fail(id_position(spec_.graph->node), row,
                 ids[row].empty() ? "is no node id" : "is the id of an earlier node too");
    }
  }
}

void RowParser::write_notes() const {
  for (const auto& [which, count] : skipped_) {
    note_skipped(name_, count, "row", which);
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
