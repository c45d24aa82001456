// What a model needs to know about its inputs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sparseloom::training {

/// How the label column is read; the loss decides. kUnlabeled needs no `data.label`, but reads one
/// that is given as kBinary does.
enum class Task { kRegression, kBinary, kMulticlass, kUnlabeled };

enum class Split : uint8_t { kTrain, kValid, kTest };

enum class FeatureKind {
  kId,       ///< one id for each example
  kBag,      ///< any number of ids, perhaps weighted
  kNumbers,  ///< `width` floats, already transformed
};

/// What a feature describes. In a log, that is a user or an item.
enum class Side : uint8_t { kRow, kUser, kItem };

struct FeatureInfo {
  std::string name;
  FeatureKind kind = FeatureKind::kId;
  int64_t table = -1;               ///< a position in Schema::tables; -1 for numbers
  int64_t width = 0;                ///< numbers only
  int64_t max_sequence_length = 0;  ///< above 0 for a bag that is a sequence
  bool pooled = true;               ///< false for a bag with `"pooled": false`
  Side side = Side::kRow;
  /// The first feature that has the same ids. An id that is new to one is new to all of them.
  size_t first_twin = 0;
};

struct TableInfo {
  std::string name;
  int64_t rows = 0;  ///< row 0 stands for unseen ids, unless the table is hashed
  bool hashed = false;
  std::optional<int64_t> padding_row;
};

struct Schema {
  std::vector<FeatureInfo> features;  ///< in the order of the config's `features`
  std::vector<TableInfo> tables;      ///< in the order of `tables`; each is used by a feature
  /// kMulticlass: the label of each class. kBinary: the negative label, then the positive.
  std::vector<std::string> classes;
  double label_mean = 0;  ///< over the training rows; a good start for an output bias
  double label_stddev = 0;
  bool has_groups = false;
  bool has_graph = false;
  bool has_log = false;
  int64_t sequence_length = 0;  ///< the most items of a history, if the log is ordered
  bool is_format_1 = false;     ///< of the run; see docs/formats.md
};

/// The keys of a table's config that shape its vocabulary. The model checks a table's keys.
inline const std::vector<std::string> kVocabularyKeys = {"min_count", "hash_buckets", "padding_id"};

/// The keys of a feature's config that are left to the model. The data side checks a feature's
/// keys.
inline const std::vector<std::string> kModelFeatureKeys = {"l2", "dropout"};

}  // namespace sparseloom::training
