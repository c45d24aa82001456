// Cutting rows into batches.
#pragma once

#include <functional>

#include "training/data/cache.h"
#include "training/io/storage/hash.h"

namespace sparseloom::training {

/// Rows, and the order in which to use them.
struct Window {
  /// In the order, a row that belongs to another rank.
  static constexpr int32_t kElsewhere = -1;

  Rows rows;
  std::vector<int32_t> order;
};

/// Refills a window; false at the end.
using WindowSource = std::function<bool(Window&)>;

class Batcher {
 public:
  Batcher(WindowSource source, int64_t batch_size)
      : source_(std::move(source)), batch_size_(batch_size) {}

  /// This rank's rows of the next batch, which may be none.
  std::optional<Rows> next();
  /// Of the latest batch, on all ranks together.
  int64_t whole_size() const { return whole_size_; }
  /// Where this rank's rows are in that whole batch.
  std::span<const int32_t> places() const { return places_; }

 private:
  /// Moves on to the next rows of the window, or of the next window; false at the end.
  bool advance();

  WindowSource source_;
  int64_t batch_size_;
  int64_t whole_size_ = 0;
  std::vector<int32_t> places_;
  Window window_;
  /// Positions in the window's order: the next to use, and the end of those that were gathered.
  size_t used_ = 0;
  size_t gathered_end_ = 0;
  Rows gathered_;
  int64_t next_gathered_ = 0;
  bool finished_ = false;
};

/// One of the ranks among which each batch is divided. The batches are the same for any number.
struct Share {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t batch_size = 1;
};

/// One pass over a split, without its first `skip` rows. With `random`, each window is a shuffle
/// buffer, filled from chunks that are drawn from all over the split.
WindowSource cached_windows(const Cache& cache, Split split, std::optional<Random> random,
                            int64_t skip, Share share = {});

}  // namespace sparseloom::training
