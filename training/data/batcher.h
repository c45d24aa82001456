// Cutting rows into batches.
#pragma once

#include <functional>

#include "training/data/cache.h"
#include "training/data/hash.h"

namespace sparseloom::training {

/// Rows, and the order in which to use them.
struct Window {
  Rows rows;
  std::vector<int32_t> order;
};

/// Refills a window; false at the end.
using WindowSource = std::function<bool(Window&)>;

class Batcher {
 public:
  Batcher(WindowSource source, int64_t batch_size)
      : source_(std::move(source)), batch_size_(batch_size) {}

  std::optional<Rows> next();

 private:
  WindowSource source_;
  int64_t batch_size_;
  Window window_;
  size_t used_ = 0;
  bool finished_ = false;
};

/// One pass over a split, without its first `skip` rows. With `random`, each window is a shuffle
/// buffer, filled from chunks that are drawn from all over the split.
WindowSource cached_windows(const Cache& cache, Split split, std::optional<Random> random,
                            int64_t skip);

}  // namespace sparseloom::training
