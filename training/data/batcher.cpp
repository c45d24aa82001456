#include "training/data/batcher.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kShuffleBufferBytes = 32 << 20;

class CachedWindows {
 public:
  CachedWindows(const Cache& cache, Split split, std::optional<Random> random, int64_t skip)
      : cache_(cache),
        chunks_(cache.chunks[static_cast<size_t>(split)]),
        random_(random),
        skip_(skip) {
    if (random_) {
      random_->shuffle(chunks_);
    }
  }

  bool operator()(Window& window) {
    while (next_ < chunks_.size()) {
      const size_t first = next_;
      int64_t rows = 0;
      for (int64_t bytes = 0; next_ < chunks_.size() && bytes < capacity(); ++next_) {
        bytes += chunks_[next_].place.size;
        rows += chunks_[next_].rows;
      }
      // Drawn for a skipped window too, so that a resumed epoch goes on as it would have.
      const uint64_t seed = random_ ? random_->next() : 0;
      if (skip_ >= rows) {
        skip_ -= rows;
        continue;
      }
      window.rows.clear();
      for (size_t chunk = first; chunk < next_; ++chunk) {
        window.rows.append(cache_.read(chunks_[chunk]));
      }
      window.order = positions_between(0, rows);
      if (random_) {
        Random(seed).shuffle(window.order);
      }
      window.order.erase(window.order.begin(), window.order.begin() + std::exchange(skip_, 0));
      return true;
    }
    return false;
  }

 private:
  int64_t capacity() const { return random_ ? kShuffleBufferBytes : 1; }

  const Cache& cache_;
  std::vector<Cache::Chunk> chunks_;
  std::optional<Random> random_;
  int64_t skip_;
  size_t next_ = 0;
};

}  // namespace

std::optional<Rows> Batcher::next() {
  Rows batch;
  while (batch.size < batch_size_ && !finished_) {
    if (used_ == window_.order.size()) {
      finished_ = !source_(window_);
      used_ = 0;
      continue;
    }
    const size_t count = std::min<size_t>(window_.order.size() - used_, batch_size_ - batch.size);
    batch.append(window_.rows, std::span(window_.order).subspan(used_, count));
    used_ += count;
  }
  return batch.size > 0 ? std::optional(std::move(batch)) : std::nullopt;
}

WindowSource cached_windows(const Cache& cache, Split split, std::optional<Random> random,
                            int64_t skip) {
  return CachedWindows(cache, split, random, skip);
}

}  // namespace sparseloom::training
