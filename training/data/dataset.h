// From a config's `data` and `features`, and the vocabulary keys of its `tables`, to batches.
#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "training/config/node.h"
#include "training/data/batch.h"
#include "training/data/cache_options.h"
#include "training/data/schema.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {

struct ReadOptions {
  int64_t batch_size = 4096;
  bool labels = true;  ///< false: the label column is not read and need not exist
  std::vector<std::string> copy_columns;       ///< input columns to hand on as text
  std::vector<std::string> optional_features;  ///< their columns may be absent, and are then empty
  bool pin_memory = false;
  std::string edges;     ///< read_graph only: an edge file to use in place of the training edges
  std::string encoding;  ///< in place of `data.encoding`
  /// With labels, only this split's rows are given. By default that is the test rows, or all rows
  /// of data that has no splits.
  std::optional<Split> split;
  bool is_training_data = false;  ///< so that its splits can be drawn again
};

/// All that was learned from the training rows: vocabularies, statistics, classes, histories and
/// edges. Immutable and cheap to copy.
class Encoder {
 public:
  explicit Encoder(std::shared_ptr<const Encoding> encoding) : encoding_(std::move(encoding)) {}

  /// One versioned, checksummed file, written atomically. It needs no config to be loaded.
  void save(const std::filesystem::path& file) const;
  static Encoder load(const std::filesystem::path& file);

  const std::shared_ptr<const Encoding>& encoding() const { return encoding_; }
  const Schema& schema() const;
  /// Equal for encoders that give a model the same inputs.
  std::string identity() const;
  /// Whether a fraction of the training files was held out.
  bool draws_splits() const;
  /// The table's row for each id; 0 for one that is unseen.
  std::vector<int32_t> rows_of(int64_t table, std::span<const std::string_view> ids) const;
  /// The id that a row of a table stands for. Row 0 is "<unseen>"; a hashed row is its number.
  std::string id(int64_t table, int64_t row) const;

  /// The rows of a file, folder or glob, in order. Ends with a note of how many ids were unseen.
  std::unique_ptr<BatchStream> read(const std::string& path, const ReadOptions& options) const;
  Graph read_graph(const std::string& path, const ReadOptions& options) const;
  /// The file and line of one of those rows, counted from 0.
  std::string place_of(int64_t row, const std::string& path, const ReadOptions& options) const;

 private:
  std::shared_ptr<const Encoding> encoding_;
};

/// The order of the rows depends on (shuffle, seed, epoch) alone.
struct StreamOptions {
  int64_t batch_size = 4096;
  bool shuffle = false;
  uint64_t seed = 0;
  int64_t epoch = 0;
  int64_t first_batch = 0;  ///< resumes an epoch after this many batches
  bool hides_ids = false;   ///< at each table's `unseen_rate`
  bool pin_memory = false;
  /// Each rank gets its share, perhaps empty, of every batch.
  int64_t rank = 0;
  int64_t world_size = 1;
};

/// The training, validation and test rows, encoded once and kept on disk.
class Dataset {
 public:
  /// Checks the config, then reads all the data, unless the cache holds the same data under the
  /// same settings. The cache is a file in `data.cache`, else in the given folder, which is
  /// created; without `cache` it is a temporary file.
  Dataset(const Node& config, Task task, const std::optional<CacheOptions>& cache = {});

  const Encoder& encoder() const;
  const Schema& schema() const { return encoder().schema(); }
  /// 0 for a split that the config does not ask for; never 0 for kTrain.
  int64_t rows(Split split) const;
  /// For each feature, the share of its ids that training hides.
  const std::vector<double>& unseen_rates() const;

  /// ceil(rows / batch_size) batches, of which the last may be short. Not for a graph.
  std::unique_ptr<BatchStream> stream(Split split, const StreamOptions& options) const;
  /// Only when schema().has_graph.
  Graph graph() const;
  /// A graph's nodes, with ids hidden as in an epoch of training; nothing if none are.
  std::optional<Batch> with_hidden_ids(Batch nodes, const StreamOptions& options) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Reads the files but does not parse them.
Fingerprint data_fingerprint(const Node& config, Task task);

}  // namespace sparseloom::training
