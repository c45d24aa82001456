#include "training/data/spec.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "training/data/log/spec.h"
#include "training/data/owners.h"
#include "training/data/values/ids.h"
#include "training/data/vocabulary.h"
#include "training/io/values/date.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxSequenceLength = 65'536;
constexpr int64_t kMaxBuckets = 10'000;

struct TypeEntry {
  std::string name;
  FeatureType type;
  FeatureKind kind;
  Node::Names keys;
};

const std::vector<TypeEntry> kTypes = {
    {"id", FeatureType::kId, FeatureKind::kId, {"table", "column"}},
    {"bag",
     FeatureType::kBag,
     FeatureKind::kBag,
     {"table", "column", "separator", "brackets", "weights", "weight_separator",
      "max_sequence_length", "pooled"}},
    {"cross", FeatureType::kCross, FeatureKind::kId, {"table", "columns"}},
    {"date", FeatureType::kDate, FeatureKind::kBag, {"table", "column", "parts", "clock"}},
    {"history",
     FeatureType::kHistory,
     FeatureKind::kBag,
     {"table", "column", "user", "length", "max_sequence_length", "pooled"}},
    {"buckets", FeatureType::kBuckets, FeatureKind::kId, {"table", "column", "buckets"}},
    {"number",
     FeatureType::kNumber,
     FeatureKind::kNumbers,
     {"column", "columns", "transform", "missing_flag"}},
    {"vector",
     FeatureType::kNumber,
     FeatureKind::kNumbers,
     {"column", "length", "transform", "separator"}},
};

/// With no "type", a feature is an id, or a bag if it has one of a bag's keys.
const TypeEntry& feature_type(const Node& node) {
  Node::Names names;
  for (const TypeEntry& entry : kTypes) {
    names.push_back(entry.name);
  }
  const bool bag_keys = std::ranges::any_of(node.members(), [](const Node& member) {
    const auto has = [&](const Node::Names& keys) {
      return std::ranges::count(keys, member.key());
    };
    return !has(kTypes[0].keys) && !has(kModelFeatureKeys) && member.key() != "of";
  });
  const std::string name = node["type"].choice_or(bag_keys ? "bag" : "id", names);
  const TypeEntry& entry = *std::ranges::find(kTypes, name, &TypeEntry::name);
  Node::Names keys = entry.keys;
  keys.insert(keys.end(), {"type", "of"});
  node.allow_keys(keys, kModelFeatureKeys);
  return entry;
}

FeatureSpec parse_feature(const Node& node, const Node::Names& tables) {
  const TypeEntry& entry = feature_type(node);
  FeatureSpec feature{.info = {node.key(), entry.kind}, .type = entry.type, .path = node.path()};
  if (node["column"] && node["columns"]) {
    node.fail(R"(has both "column" and "columns")");
  }
  feature.columns = node["columns"] || entry.type == FeatureType::kCross
                        ? some_texts(node["columns"])
                        : Node::Names{filled_text_or(node["column"], node.key())};

  if (entry.type == FeatureType::kNumber) {
    const auto transform =
        node["transform"].choice_or("standardize", {"standardize", "log", "none"});
    feature.logarithm = transform == "log";
    feature.standardize = transform != "none";
    feature.missing_flag = node["missing_flag"].boolean_or(false);
    if (entry.name == "vector") {
      feature.vector_length = node["length"].required().integer(1, kMaxSequenceLength);
      feature.separator = filled_text_or(node["separator"], feature.separator);
    }
    feature.info.width =
        static_cast<int64_t>(feature.number_count()) * (feature.missing_flag ? 2 : 1);
    return feature;
  }
  if (!node["table"]) {
    node.fail(R"(needs a "table", or "type": "number")");
  }
  feature.info.table = std::ranges::find(tables, node["table"].choice(tables)) - tables.begin();
  feature.info.max_sequence_length =
      node["max_sequence_length"].integer_or(0, 1, kMaxSequenceLength);
  feature.info.pooled = node["pooled"].boolean_or(true);
  feature.separator = filled_text_or(node["separator"], feature.separator);
  feature.brackets = node["brackets"].boolean_or(false);
  feature.finds_brackets = !node["separator"] && !node["brackets"];
  feature.weight_separator = filled_text_or(node["weight_separator"]);
  feature.weights_column = filled_text_or(node["weights"]);
  feature.buckets = node["buckets"].integer_or(32, 2, kMaxBuckets);
  feature.length = node["length"].integer_or(20, 1, kMaxSequenceLength);
  if (node["weights"] && node["weight_separator"]) {
    node.fail(R"(has both "weights" and "weight_separator")");
  }
  if (node["max_sequence_length"] &&
      (node["weights"] || node["weight_separator"] || !feature.info.pooled)) {
    node["max_sequence_length"].fail(R"(goes with neither weights nor "pooled": false)");
  }
  if (entry.type == FeatureType::kHistory) {
    feature.user_column = filled_text_or(node["user"].required());
  }
  for (const Node& part : node["parts"].one_or_more()) {
    feature.date_parts.push_back(part.choice(kDateParts));
  }
  feature.has_local_clock = node["clock"].choice_or("utc", {"utc", "local"}) == "local";
  if (feature.date_parts.empty()) {
    feature.date_parts = {"month", "weekday", "hour"};
  }
  return feature;
}

TableSpec parse_table(const Node& node, const Spelling& spelling) {
  for (const char* key : {"min_count", "padding_id", "unseen_rate"}) {
    if (node[key] && node["hash_buckets"]) {
      node[key].fail("does not go with hash_buckets, which keeps no vocabulary");
    }
  }
  TableSpec table{node.key(), node["min_count"].integer_or(1, 1, Vocabulary::kMaxSize),
                  node["hash_buckets"].integer_or(0, 1, Vocabulary::kMaxSize)};
  if (const Node padding = node["padding_id"]) {
    const std::string text = padding.is_number() ? padding.dump() : padding.text();
    table.padding_id = spelling.is_format_1 ? text : std::string(Ids(spelling, 0).of(text));
  }
  table.pretrained = filled_text_or(node["pretrained"]);
  return table;
}

SplitSpec parse_split(const Node& node) {
  if (!node.is_number()) {
    return {.files = node ? some_texts(node) : Node::Names{}};
  }
  if (node.number(0) >= 1) {
    node.fail("must be a file, or a fraction below 1, but is ", node.dump());
  }
  return {.fraction = node.number()};
}

LabelSpec parse_label(const Node& data, Task task) {
  LabelSpec label{
      filled_text_or(task == Task::kUnlabeled ? data["label"] : data["label"].required()), task};
  label.skip_unlabeled = data["skip_unlabeled"].boolean_or(false);
  if (const Node threshold = data["threshold"]) {
    if (task == Task::kMulticlass) {
      threshold.fail("makes a label of 0 or 1, which needs the loss binary_cross_entropy");
    }
    label.threshold = threshold.number();
  }
  if (const Node positive = data["positive"]) {
    if (!label.has_classes() || task == Task::kMulticlass) {
      positive.fail("needs the loss binary_cross_entropy, and no data.threshold");
    }
    label.positive = positive.is_text() ? filled_text_or(positive) : positive.dump();
  }
  return label;
}

std::string settings_text(const Node& config, const DataSpec& spec) {
  Json settings = {{"data", config["data"].json()}};
  if (spec.trains_on_valid) {
    settings["train"] = {{"refit", 1}};
  }
  if (const FeatureSpec* item = owned_feature(spec)) {
    settings["data"]["user"] = item->user_column;
    settings["loss"] = {{"item", item->info.name}};
  }
  for (const Node& feature : config["features"].members()) {
    Json& kept = settings["features"][feature.key()] = feature.json();
    for (const std::string& key : kModelFeatureKeys) {
      kept.erase(key);
    }
  }
  for (const Node& table : config["tables"].members()) {
    Json& kept = settings["tables"][table.key()] = Json::object();
    for (const std::string& key : kVocabularyKeys) {
      if (table[key]) {
        kept[key] = table[key].json();
      }
    }
  }
  return Node(std::move(settings)).dump();
}

/// The rules that join several keys.
void check_together(const DataSpec& spec, const Node& config) {
  const Node data = config["data"];
  if (spec.splits[1].fraction + spec.splits[2].fraction >= 1) {
    data["test"].fail("and data.valid leave no rows for training");
  }
  if (spec.split_by_time && spec.time_column.empty()) {
    data["split_by_time"].fail("needs data.time, the column to order the rows by");
  }
  for (const char* split : {"valid", "test"}) {
    if (spec.graph && data[split] && !data[split].is_number()) {
      data[split].fail("cannot be a file for a graph; use a fraction, or a column in data.split");
    }
  }
  for (const char* key : {"group", "sample", "max_rows"}) {
    if (data[key] && (spec.graph || spec.log)) {
      data[key].fail("goes with neither a graph nor a log");
    }
  }
  if (spec.split_by_group && (!data["group"] || spec.split_by_time)) {
    data["split_by_group"].fail("needs data.group, and no data.split_by_time");
  }
  if (data["group"] && spec.label.task != Task::kBinary && spec.label.task != Task::kRegression) {
    data["group"].fail("needs the loss binary_cross_entropy or mean_squared_error");
  }
  if (config["train"]["refit"] && !spec.splits[1].files.empty() &&
      (spec.splits[2].fraction > 0 || !spec.split_column.empty())) {
    config["train"]["refit"].fail(
        "cannot join a file in data.valid to rows that are split further; ",
        "put the test rows in a file too");
  }
  if (spec.features.empty()) {
    config["features"].fail("must name at least one feature");
  }
  for (const FeatureSpec& feature : spec.features) {
    const Node node = config["features"][feature.info.name];
    if (node["of"] && !spec.log) {
      node["of"].fail("needs data.log");
    }
    if (feature.type == FeatureType::kHistory) {
      if (spec.time_column.empty()) {
        node.fail("a history needs data.time, the column that says when each row happened");
      }
    } else if (std::ranges::count(feature.columns, spec.label.column) > 0) {
      node.fail("reads the label column ", quote(spec.label.column));
    }
  }
  for (int64_t table = 0; table < std::ssize(spec.tables); ++table) {
    if (std::ranges::none_of(spec.features, [&](auto& f) { return f.info.table == table; })) {
      config["tables"][spec.tables[table].name].fail("no feature uses this table");
    }
  }
}

}  // namespace

std::string filled_text_or(const Node& node, const std::string& fallback) {
  if (node && node.text().empty()) {
    node.fail("must not be empty");
  }
  return node.text_or(fallback);
}

Node::Names some_texts(const Node& node) {
  Node::Names texts = node.required().texts();
  if (texts.empty() || std::ranges::any_of(texts, &std::string::empty)) {
    node.fail("must not be empty");
  }
  return texts;
}

FileOptions parse_file_options(const Node& data) {
  FileOptions options{filled_text_or(data["separator"]), filled_text_or(data["encoding"]),
                      data["columns"].texts()};
  options.escaped = data["escaped"].boolean_or(false);
  if (data["quoted"]) {
    options.quoted = data["quoted"].boolean();
  }
  const std::string& separator = options.separator;
  if ((separator.size() > 1 && separator != "::") ||
      separator.find_first_of(std::string_view("\"\r\n\0", 4)) != std::string::npos) {
    data["separator"].fail(R"(must be one character, such as "\t", or "::", but is )",
                           quote(separator));
  }
  return options;
}

GraphSpec parse_graph(const Node& node) {
  node.allow_keys({"edges", "node", "source", "target", "weight", "undirected"});
  GraphSpec graph{some_texts(node["edges"]), filled_text_or(node["node"]),
                  filled_text_or(node["source"]), filled_text_or(node["target"])};
  if (node["weight"].is_text()) {
    graph.weight = filled_text_or(node["weight"]);
  } else {
    graph.weighted = node["weight"].boolean_or(true);
  }
  graph.undirected = node["undirected"].boolean_or(false);
  return graph;
}

Spelling parse_spelling(const Node& data, bool is_format_1) {
  Spelling spelling{.is_format_1 = is_format_1};
  if (data["missing"]) {
    spelling.missing = MissingValues(data["missing"].texts(), is_format_1);
  }
  if (data["missing"] || is_format_1) {
    spelling.missing_ids = spelling.missing;
  }
  for (const Node& column : data["missing_in"].members()) {
    spelling.missing_in[loose_name(column.key())] = MissingValues(column.texts(), is_format_1);
  }
  if (data["decimal"]) {
    spelling.decimal_comma = data["decimal"].choice({".", ","}) == ",";
  }
  if (data["date_order"]) {
    spelling.day_first = data["date_order"].choice({"day_first", "month_first"}) == "day_first";
  }
  if (data["time_is_date"]) {
    spelling.time_is_date = data["time_is_date"].boolean();
  }
  return spelling;
}

DataSpec::DataSpec(const Node& config, Task task, bool is_format_1) {
  const Node data = config["data"].required().allow_keys(
      {"train",         "valid",   "test",       "label",     "split",        "split_by_time",
       "seed",          "time",    "weight",     "threshold", "positive",     "skip_unlabeled",
       "graph",         "columns", "separator",  "encoding",  "quoted",       "decimal",
       "date_order",    "missing", "missing_in", "cache",     "skip_unsplit", "time_is_date",
       "escaped",       "log",     "user",       "group",     "sample",       "max_rows",
       "split_by_group"});
  splits = {SplitSpec{some_texts(data["train"])}, parse_split(data["valid"]),
            parse_split(data["test"])};
  split_column = filled_text_or(data["split"]);
  skip_unsplit = data["skip_unsplit"].boolean_or(false);
  const Node moment = data["split_by_time"];
  split_by_time =
      (data["log"] && (moment.is_text() || moment.is_number())) || moment.boolean_or(false);
  split_by_group = data["split_by_group"].boolean_or(false);
  seed = data["seed"].integer_or(0, 0);
  cache = filled_text_or(data["cache"]);
  files = parse_file_options(data);
  spelling = parse_spelling(data, is_format_1);
  label = parse_label(data, task);
  weight_column = filled_text_or(data["weight"]);
  group_column = filled_text_or(data["group"]);
  time_column = filled_text_or(data["time"]);
  sample = data["sample"].number_or(1, 1e-9, 1);
  max_rows = data["max_rows"].integer_or(Node::kMaxInteger, 1);
  trains_on_valid = config["train"]["refit"].is_number();
  if (data["graph"]) {
    graph = parse_graph(data["graph"]);
  }

  Node::Names table_names;
  for (const Node& table : config["tables"].members()) {
    tables.push_back(parse_table(table, spelling));
    table_names.push_back(table.key());
  }
  for (const Node& feature : config["features"].members()) {
    features.push_back(parse_feature(feature, table_names));
    features.back().has_local_clock |= is_format_1;
    features.back().finds_brackets &= !is_format_1;
  }
  if (data["log"]) {
    parse_log(config, *this);
  } else if (!is_format_1) {
    find_owner(config, *this);
  }
  check_together(*this, config);
  settings = settings_text(config, *this);
  if (trains_on_valid && !log) {
    std::ranges::move(std::exchange(splits[1].files, {}), std::back_inserter(splits[0].files));
  }
}

FileOptions DataSpec::file_options(const std::string& other_encoding) const {
  FileOptions options = files;
  options.encoding = other_encoding.empty() ? files.encoding : other_encoding;
  return options;
}

FileOptions DataSpec::other_file_options(const std::string& other_encoding) const {
  return {.encoding = file_options(other_encoding).encoding,
          .quoted = files.quoted,
          .escaped = files.escaped};
}

std::vector<std::pair<std::string, std::vector<std::string>>> data_paths(const Node& config) {
  const Node data = config["data"];
  std::vector<std::pair<std::string, std::vector<std::string>>> paths;
  for (const Node& node : {data["train"], data["valid"], data["test"], data["graph"]["edges"],
                           data["log"]["users"], data["log"]["items"]}) {
    if (node && !node.is_number()) {
      paths.emplace_back(node.path(), some_texts(node));
    }
  }
  return paths;
}

}  // namespace sparseloom::training
