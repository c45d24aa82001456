// From the cells of files to rows.
#pragma once

#include "training/data/encoding.h"
#include "training/data/labels.h"
#include "training/data/prefetcher.h"
#include "training/data/values/ids.h"

namespace sparseloom::training {

/// Every id and class in the training files, whatever its split, numbered as first met.
struct Sightings {
  std::vector<Vocabulary> ids;  ///< for each table
  ClassFinder labels;
};

enum class FileRole {
  kTraining,  ///< `data.train`, whose rows are kTrain unless a split column says otherwise
  kHeldOut,   ///< `data.valid` or `data.test`, which may not mark a row for training
  kNew,       ///< any other, whose rows are kTest unless a split column says otherwise
};

struct ParseOptions {
  FileRole role = FileRole::kNew;
  bool labels = true;
  std::vector<std::string> copy_columns;  ///< only without labels, since those may skip rows
  /// While learning, ids and classes get their numbers from here, and not from the encoding.
  Sightings* sightings = nullptr;
  std::vector<std::string> optional_features;
  std::string encoding;    ///< in place of `data.encoding`
  Side side = Side::kRow;  ///< the features of other sides are left empty
};

/// Gives nothing at the end.
using BlockSource = std::function<std::optional<Block>()>;

/// Every column that the config names. Those that these options can do without are optional.
std::vector<ColumnRequest> column_requests(const DataSpec& spec, const ParseOptions& options);

/// Files are read and split into cells on another thread. The rows still need Encoding::encode.
class RowParser {
 public:
  RowParser(const Encoding& encoding, const Input& input, const ParseOptions& options);
  /// The blocks have the columns of `column_requests`, and `name` stands for them in notes.
  RowParser(const Encoding& encoding, std::string name, ParseOptions options, BlockSource blocks,
            bool reads_ahead = true);

  /// At least one row. Notes at the end how many rows were skipped and how many ids were unseen.
  std::optional<Rows> next();

  /// A graph's node ids, so far.
  Vocabulary& nodes() { return nodes_; }
  const QuantityReader& quantities() const { return quantities_; }
  /// Whether a file so far has had the split column.
  bool has_splits() const { return has_splits_; }

 private:
  using IdList = std::vector<std::string_view>;
  using IdSpan = std::span<const std::string_view>;

  bool reads_labels() const;
  size_t position(const std::string& column, bool as_text = false) const;
  size_t id_position(const std::string& column) const;

  Column parse_feature(const Block& block, const FeatureSpec& feature);
  Column parse_ids(const Block& block, const FeatureSpec& feature);
  Column parse_bags(const Block& block, const FeatureSpec& feature);
  Column parse_cross(const Block& block, const FeatureSpec& feature);
  Column parse_dates(const Block& block, const FeatureSpec& feature);
  Column parse_history(const Block& block, const FeatureSpec& feature);
  Column parse_numbers(const Block& block, const FeatureSpec& feature);
  Column parse_vectors(const Block& block, const FeatureSpec& feature);
  std::vector<uint64_t> parse_keys(const Block& block, const std::string& column);
  IdList single_ids(const Block& block, const std::string& column);
  std::vector<int32_t> look_up(const FeatureSpec& feature, IdSpan ids);

  /// Leaves out the rows that the config says not to use.
  void skip_rows(Block& block);
  void take_sample(Block& block);
  void skip(Block& block, const char* which, const std::function<bool(size_t)>& is_skipped);
  Rows parse_rows(const Block& block);
  size_t label_position() const;
  bool has_label(const Cell& cell) const;
  std::vector<double> parse_labels(const Block& block);
  int32_t parse_class(const Block& block, size_t column, size_t row);
  std::vector<double> parse_times(const Block& block);
  std::vector<float> parse_weights(const Block& block);
  std::vector<Split> parse_splits(const Block& block);
  void parse_nodes(const Block& block, Rows& rows);
  void write_notes() const;

  const Encoding& encoding_;
  const DataSpec& spec_;
  ParseOptions options_;
  std::string name_;
  std::vector<ColumnRequest> requests_;
  std::map<std::pair<std::string, bool>, size_t> positions_;
  QuantityReader quantities_;
  std::optional<Ids> ids_;               // of the present block
  bool ids_keep_their_spelling_ = true;  // in every block so far
  Vocabulary nodes_;
  bool has_splits_ = false;
  int64_t rows_read_ = 0;
  std::map<std::string, int64_t> unseen_;   // by feature
  std::map<std::string, int64_t> skipped_;  // by reason
  Prefetcher<Block> blocks_;
};

}  // namespace sparseloom::training
