// The config's `data` and `features`, checked.
#pragma once

#include <array>

#include "training/config/node.h"
#include "training/data/schema.h"
#include "training/data/values/quantities.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {

inline constexpr std::array<const char*, 3> kSplitNames = {"train", "valid", "test"};

enum class FeatureType { kId, kBag, kCross, kDate, kHistory, kBuckets, kNumber };

struct FeatureSpec {
  FeatureInfo info;
  FeatureType type = FeatureType::kId;
  std::string path;
  std::vector<std::string> columns;  ///< several for a cross or for numbers

  std::string separator = "|";  // bags
  bool brackets = false;
  bool finds_brackets = false;  ///< as when a list column is saved as CSV
  std::string weight_separator;
  std::string weights_column;

  std::vector<std::string> date_parts;
  bool has_local_clock = false;

  /// Of a history, and of the item that in_batch_softmax ranks. Each user's items are remembered.
  std::string user_column;
  int64_t length = 0;

  int64_t buckets = 0;

  bool logarithm = false;  // numbers
  bool standardize = false;
  bool missing_flag = false;
  int64_t vector_length = 0;  ///< above 0 if the column holds lists of this many

  size_t number_count() const { return vector_length > 0 ? vector_length : columns.size(); }

  bool reads_ids() const {
    return type != FeatureType::kDate && type != FeatureType::kBuckets &&
           type != FeatureType::kNumber;
  }
};

struct TableSpec {
  std::string name;
  int64_t min_count = 1;
  int64_t hash_buckets = 0;
  std::optional<std::string> padding_id;
  std::string pretrained;
};

struct LabelSpec {
  std::string column;  ///< empty without labels
  Task task = Task::kUnlabeled;
  std::optional<double> threshold;
  std::string positive;
  bool skip_unlabeled = false;

  bool has_classes() const { return !column.empty() && task != Task::kRegression && !threshold; }
};

/// Where a split's rows come from: files of its own, or a fraction of the training files.
struct SplitSpec {
  std::vector<std::string> files;
  double fraction = 0;
};

struct GraphSpec {
  std::vector<std::string> edges;
  std::string node;  ///< without it, a node's id is its position
  std::string source;
  std::string target;
  std::string weight;
  bool weighted = true;
  bool undirected = false;
};

/// The users or the items of a log.
struct PartySpec {
  std::string name;                ///< "user" or "item"
  std::string column;              ///< of the log
  std::vector<std::string> files;  ///< of attributes
  std::string key;                 ///< the column that has the ids there
};

struct LogSpec {
  PartySpec users;
  PartySpec items;
  bool is_ordered = false;
  int64_t length = 0;       ///< the most items of a history in training, or of a sequence
  int64_t valid_users = 0;  ///< the most that a validation figure is of
  bool holds_out_last = false;
  std::string valid_from;  ///< a time, as a cell would hold it

  const PartySpec& of(Side side) const { return side == Side::kUser ? users : items; }
};

/// The parts of a config that say how edges are read.
struct EdgeFormat {
  const GraphSpec& graph;
  const FileOptions& files;
  const Spelling& spelling;
};

struct DataSpec {
  DataSpec(const Node& config, Task task, bool is_format_1 = false);

  /// The JSON that gives this spec again. It leaves out the keys that are the model's.
  std::string settings;

  std::array<SplitSpec, 3> splits;
  std::string split_column;
  bool skip_unsplit = false;
  bool split_by_time = false;
  bool split_by_group = false;
  uint64_t seed = 0;
  bool trains_on_valid = false;
  double sample = 1;  ///< the share of the training files' rows that are used
  int64_t max_rows = 0;
  std::string cache;

  FileOptions files;
  Spelling spelling;
  LabelSpec label;
  std::string weight_column;
  std::string group_column;
  std::string time_column;
  std::optional<GraphSpec> graph;
  std::optional<LogSpec> log;
  /// The columns that could each be the user of in_batch_softmax, if there are several.
  std::vector<std::string> possible_users;

  std::vector<TableSpec> tables;
  std::vector<FeatureSpec> features;

  EdgeFormat edge_format() const { return {graph.value(), files, spelling}; }
  /// For files that are laid out as the training files are, or for those with columns of their own.
  FileOptions file_options(const std::string& other_encoding) const;
  FileOptions other_file_options(const std::string& other_encoding = "") const;
};

/// Refuses an empty text.
std::string filled_text_or(const Node& node, const std::string& fallback = "");
/// One or more texts, none of them empty.
Node::Names some_texts(const Node& node);

/// These read their keys of a config's `data`.
FileOptions parse_file_options(const Node& data);
GraphSpec parse_graph(const Node& node);
Spelling parse_spelling(const Node& data, bool is_format_1 = false);

/// The paths under each key of `data` that names files.
std::vector<std::pair<std::string, std::vector<std::string>>> data_paths(const Node& config);

}  // namespace sparseloom::training
