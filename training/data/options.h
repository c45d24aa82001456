// How rows are read and cut into batches.
#pragma once

#include "training/data/schema.h"
#include "training/io/storage/hash.h"
#include "training/io/tables/table.h"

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
  Input history;                  ///< for a log: a file of rows that follow its own
  bool finds_owned = false;       ///< fills in Audience::owned for rows that are no log
  bool reads_item = false;        ///< for a log, without labels: each row's item is its target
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

  uint64_t batch_seed(int64_t batch) const {
    return Random(Random(~seed, epoch).next(), batch).next();
  }
};

}  // namespace sparseloom::training
