// From a config's `data` and `features`, and the vocabulary keys of its `tables`, to batches.
#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "training/config/node.h"
#include "training/data/batch.h"
#include "training/data/cache_options.h"
#include "training/data/options.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {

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
  /// Whether rows of the training files were held out by a rule, and not by a column.
  bool draws_splits() const;
  /// The table's row for each id; 0 for one that is unseen.
  std::vector<int32_t> rows_of(int64_t table, std::span<const std::string_view> ids) const;
  /// The id that a row of a table stands for. Row 0 is "<unseen>"; a hashed row is its number.
  std::string id(int64_t table, int64_t row) const;

  /// The rows of a file, folder or glob, in order. Ends with a note of how many ids were unseen.
  std::unique_ptr<BatchStream> read(const Input& input, ReadOptions options) const;
  /// The features of all of a log's items, in order, and then of an item that it lacks.
  std::unique_ptr<BatchStream> read_items(bool pin_memory) const;
  Graph read_graph(const Input& input, const ReadOptions& options) const;
  /// The file and line of one of those rows, counted from 0.
  std::string place_of(int64_t row, const Input& input, const ReadOptions& options) const;

 private:
  std::shared_ptr<const Encoding> encoding_;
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

  /// What an epoch of training scores, and in how many batches. Not for a graph.
  int64_t rows_per_epoch() const;
  int64_t batches_per_epoch(int64_t batch_size) const;

  /// The last batch may be short. Not for a graph.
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
