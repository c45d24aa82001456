// From the text of files to rows.
#pragma once

#include "training/data/encoding.h"
#include "training/data/prefetcher.h"

namespace sparseloom::training {

/// Every id and class in the training files, whatever its split, numbered as first met.
struct Sightings {
  std::vector<Vocabulary> ids;  ///< for each table
  Vocabulary classes;
};

struct ParseOptions {
  bool labels = true;
  std::vector<std::string> copy_columns;  ///< only without labels, since those may skip rows
  /// While learning, ids and classes get their numbers from here, and not from the encoding.
  Sightings* sightings = nullptr;
  std::vector<std::string> optional_features;
};

/// Every column that the config names. Those that these options can do without are optional.
std::vector<ColumnRequest> column_requests(const DataSpec& spec, const ParseOptions& options);

/// Files are read and split into cells on another thread. The rows still need Encoding::encode.
class RowParser {
 public:
  RowParser(const Encoding& encoding, const std::vector<std::string>& paths, ParseOptions options);

  /// At least one row. Notes at the end how many rows were skipped and how many ids were unseen.
  std::optional<Rows> next();

  /// A graph's node ids, so far.
  Vocabulary& nodes() { return nodes_; }
  const Conventions& conventions() const { return quantities_.conventions(); }

 private:
  using Ids = std::vector<std::string_view>;
  using IdSpan = std::span<const std::string_view>;

  bool reads_labels() const;
  bool reads_splits() const;
  size_t position(const std::string& column) const;

  Column parse_feature(const Block& block, const FeatureSpec& feature);
  Column parse_ids(const Block& block, const FeatureSpec& feature);
  Column parse_bags(const Block& block, const FeatureSpec& feature);
  Column parse_cross(const Block& block, const FeatureSpec& feature);
  Column parse_dates(const Block& block, const FeatureSpec& feature);
  Column parse_history(const Block& block, const FeatureSpec& feature);
  Column parse_numbers(const Block& block, const FeatureSpec& feature);
  /// Valid until the next call.
  IdSpan single_ids(const Block& block, const std::string& column);
  std::vector<int32_t> look_up(const FeatureSpec& feature, IdSpan ids);

  std::vector<double> parse_labels(const Block& block);
  int32_t parse_class(const Block& block, size_t column, size_t row);
  std::vector<double> parse_present(const Block& block, const std::string& column, Quantity type);
  std::vector<float> parse_weights(const Block& block);
  std::vector<Split> parse_splits(const Block& block) const;
  void parse_nodes(const Block& block);
  void skip_unlabeled(Block& block);
  void write_notes() const;

  const Encoding& encoding_;
  const DataSpec& spec_;
  ParseOptions options_;
  std::string name_;
  std::vector<ColumnRequest> requests_;
  QuantityReader quantities_;
  Ids respelled_ids_;
  Vocabulary nodes_;
  std::map<std::string, int64_t> unseen_;  ///< by feature
  int64_t skipped_ = 0;
  Prefetcher<Block> blocks_;
};

}  // namespace sparseloom::training
