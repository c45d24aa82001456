#include "training/data/batcher.h"

#include <algorithm>

namespace sparseloom::training {
namespace {

constexpr int64_t kShuffleBufferBytes = 32 << 20;
/// With fewer, ranks that read whole chunks would get very unequal shares of a batch.
constexpr int64_t kChunksPerRank = 4;

/// Rows are gathered for several batches at once, since then they share cache lines.
constexpr size_t kGathersPerWindow = 4;

class CachedWindows {
 public:
  CachedWindows(const Cache& cache, Split split, std::optional<Random> random, int64_t skip,
                Share share)
      : cache_(cache),
        chunks_(cache.chunks[static_cast<size_t>(split)]),
        random_(random),
        skip_(skip),
        share_(share) {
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
      fill(window, first, seed);
      window.order.erase(window.order.begin(), window.order.begin() + std::exchange(skip_, 0));
      return true;
    }
    return false;
  }

 private:
  int64_t capacity() const { return random_ ? kShuffleBufferBytes : 1; }
  bool is_mine(size_t index) const {
    return static_cast<int64_t>(index) % share_.ranks == share_.rank;
  }

  /// With the chunks from `first` up to `next_`. If a batch draws on many, each rank reads only its
  /// own. Otherwise all ranks read these few, and take rows in turn.
  void fill(Window& window, size_t first, uint64_t seed) const {
    const int64_t chunks_in_a_batch =
        random_ ? static_cast<int64_t>(next_ - first) : share_.batch_size / Cache::kChunkRows;
    const bool deals_chunks = chunks_in_a_batch >= kChunksPerRank * share_.ranks;
    window.rows.clear();
    window.order.clear();
    for (size_t chunk = first; chunk < next_; ++chunk) {
      if (deals_chunks && !is_mine(chunk)) {
        window.order.insert(window.order.end(), chunks_[chunk].rows, Window::kElsewhere);
        continue;
      }
      const int64_t before = window.rows.size;
      window.rows.append(cache_.read(chunks_[chunk]));
      const std::vector<int32_t> positions = positions_between(before, window.rows.size);
      window.order.insert(window.order.end(), positions.begin(), positions.end());
    }
    if (random_) {
      Random(seed).shuffle(window.order);
    }
    for (size_t i = 0; i < window.order.size() && !deals_chunks; ++i) {
      window.order[i] = is_mine(i) ? window.order[i] : Window::kElsewhere;
    }
  }

  const Cache& cache_;
  std::vector<Cache::Chunk> chunks_;
  std::optional<Random> random_;
  int64_t skip_;
  Share share_;
  size_t next_ = 0;
};

}  // namespace

bool Batcher::advance() {
  while (used_ == window_.order.size()) {
    if (finished_ = finished_ || !source_(window_); finished_) {
      return false;
    }
    used_ = 0;
  }
  const size_t rows = std::max<size_t>(window_.order.size() / kGathersPerWindow, Cache::kChunkRows);
  gathered_end_ = std::min(used_ + rows, window_.order.size());
  std::vector<int32_t> own;
  std::ranges::remove_copy(std::span(window_.order).first(gathered_end_).subspan(used_),
                           std::back_inserter(own), Window::kElsewhere);
  gathered_.clear();
  gathered_.append(window_.rows, own);
  next_gathered_ = 0;
  return true;
}

std::optional<Rows> Batcher::next() {
  Rows batch;
  places_.clear();
  for (whole_size_ = 0; whole_size_ < batch_size_ && (used_ < gathered_end_ || advance());) {
    const size_t count = std::min<size_t>(gathered_end_ - used_, batch_size_ - whole_size_);
    for (size_t i = 0; i < count; ++i) {
      if (window_.order[used_ + i] != Window::kElsewhere) {
        places_.push_back(static_cast<int32_t>(whole_size_ + i));
      }
    }
    const int64_t own = std::ssize(places_) - batch.size;
    if (own > 0) {
      batch.append(gathered_, positions_between(next_gathered_, next_gathered_ + own));
    }
    next_gathered_ += own;
    used_ += count;
    whole_size_ += static_cast<int64_t>(count);
  }
  return whole_size_ > 0 ? std::optional(std::move(batch)) : std::nullopt;
}

WindowSource cached_windows(const Cache& cache, Split split, std::optional<Random> random,
                            int64_t skip, Share share) {
  return CachedWindows(cache, split, random, skip, share);
}

}  // namespace sparseloom::training
