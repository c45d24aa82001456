// An entry is packed into one word, and dealt into a bucket by the top bits of its row. Each bucket
// is then sorted by counting, within the cache. So only the dealing writes to memory at random, and
// that in few enough streams for the cache to join them into whole lines.
#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>
#include <vector>

#include "csrc/core/cpu/in_fours.h"
#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/core/scratch.h"
#include "csrc/sparse/coalesce_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

using Word = uint64_t;
constexpr int64_t kWordsPerLine = kCacheLine / sizeof(Word);

C10_ALWAYS_INLINE int64_t field_of(Word word, int shift, int bits) {
  return static_cast<int64_t>(word >> shift & ((Word{1} << bits) - 1));
}

/// Copies word `i` to `place_of(i)`. See in_fours.h for why several places are found at a time.
template <typename PlaceOf>
C10_ALWAYS_INLINE void scatter(const Word* words, int64_t count, const PlaceOf& place_of) {
  constexpr int64_t kStep = 8;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    std::array<Word*, kStep> places;
    for (int64_t j = 0; j < kStep; ++j) {
      places[j] = place_of(i + j);
    }
    for (int64_t j = 0; j < kStep; ++j) {
      *places[j] = words[i + j];
    }
  }
  for (; i < count; ++i) {
    *place_of(i) = words[i];
  }
}

C10_NOINLINE void count_buckets(const Indices rows, int row_bits, int64_t begin, int64_t end,
                                int64_t* counts) {
  for (int64_t entry = begin; entry < end; ++entry) {
    ++counts[rows[entry] >> row_bits];
  }
}

/// `next` has each bucket's next place in `words`.
C10_NOINLINE void deal_range(const CoalesceArgs args, int64_t begin, int64_t end, int64_t* next,
                             Word* words) {
  constexpr int64_t kBlock = 512;
  const SortLayout layout = args.layout;
  for (; begin < end; begin += kBlock) {
    const int64_t count = std::min(kBlock, end - begin);
    std::array<Word, kBlock> packed;
    std::array<int32_t, kBlock> buckets;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = args.entry_rows[begin + i];
      // The bucket's own bits may stay or fall off the top, since all its words share them.
      const Word key = Word(row) << layout.column_bits | args.entry_columns[begin + i];
      packed[i] = key << layout.entry_bits | (begin + i);
      buckets[i] = static_cast<int32_t>(row >> layout.row_bits);
    }
    scatter(packed.data(), count, [&](int64_t i) {
      Word* place = words + next[buckets[i]]++;
      __builtin_prefetch(place + kWordsPerLine);
      return place;
    });
  }
}

/// Fills `words` bucket by bucket, and returns where each bucket ends. Each thread takes a range of
/// the entries, and has counters of its own.
std::vector<int64_t> deal(const CoalesceArgs& args, Word* words) {
  const SortLayout& layout = args.layout;
  const int64_t parts = std::clamp<int64_t>(args.entries / kGrainSize, 1, args.threads);
  std::vector<std::vector<int64_t>> counters(parts, std::vector<int64_t>(layout.buckets));
  const auto in_parts = [&](const auto& body) {
    parallel_for(parts, kGrainSize, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        body(args.entries * part / parts, args.entries * (part + 1) / parts, counters[part].data());
      }
    });
  };

  in_parts([&](int64_t begin, int64_t end, int64_t* counts) {
    count_buckets(args.entry_rows, layout.row_bits, begin, end, counts);
  });
  for (int64_t bucket = 0, start = 0; bucket < layout.buckets; ++bucket) {
    for (std::vector<int64_t>& own : counters) {
      start += std::exchange(own[bucket], start);
    }
  }
  in_parts([&](int64_t begin, int64_t end, int64_t* next) {
    deal_range(args, begin, end, next, words);
  });
  return std::move(counters.back());
}

/// Sorts one bucket after another, and writes its part of the results.
class BucketSorter {
 public:
  explicit BucketSorter(const CoalesceArgs& args) : args_(args), layout_(args.layout) {}

  /// `words` are the entries from `start` on. Returns whether two have the same coordinates.
  bool sort(int64_t bucket, int64_t start, std::span<Word> words) {
    if (std::ssize(words) > capacity_) {
      capacity_ = std::ssize(words);
      storage_ = make_scratch<Word>(capacity_);
    }
    words_ = words.data();
    spare_ = storage_.get();
    count_ = std::ssize(words);

    const bool is_sorted = std::ranges::is_sorted(words);
    if (!is_sorted) {
      sort_by_column();
    }
    const int row_shift = layout_.entry_bits + layout_.column_bits;
    find_starts(row_shift, layout_.row_bits);
    const int64_t first_row = bucket << layout_.row_bits;
    for (int64_t i = 0, rows = std::min(std::ssize(next_), args_.rows - first_row); i < rows; ++i) {
      args_.crow.set(first_row + i, start + next_[i]);
    }
    if (!is_sorted) {
      move_by_digit(row_shift, layout_.row_bits);
    }
    return unpack(start);
  }

 private:
  void sort_by_column() {
    const int shift = layout_.entry_bits;
    const int bits = layout_.column_bits;
    // A graph's edges often come by source, which is the column.
    if (std::ranges::is_sorted(words_, words_ + count_, {},
                               [=](Word word) { return field_of(word, shift, bits); })) {
      return;
    }
    const int64_t passes = ceil_div(bits, std::clamp(bits_for(count_) - 1, 4, 11));
    const auto digit = static_cast<int>(ceil_div(bits, passes));
    for (int done = 0; done < bits; done += digit) {
      find_starts(shift + done, std::min(digit, bits - done));
      move_by_digit(shift + done, std::min(digit, bits - done));
    }
  }

  C10_NOINLINE void find_starts(int shift, int bits) {
    next_.assign(size_t{1} << bits, 0);
    for_each_value(words_, 0, count_, [=, counts = next_.data()](int64_t /*i*/, Word word) {
      ++counts[field_of(word, shift, bits)];
    });
    int64_t start = 0;
    for (int64_t& count : next_) {
      start += std::exchange(count, start);
    }
  }

  C10_NOINLINE void move_by_digit(int shift, int bits) {
    scatter(words_, count_, [=, from = words_, to = spare_, next = next_.data()](int64_t i) {
      return to + next[field_of(from[i], shift, bits)]++;
    });
    std::swap(words_, spare_);
  }

  /// The order goes last, since the words may lie in its memory.
  C10_NOINLINE bool unpack(int64_t start) const {
    const Word* words = words_;
    const int64_t count = count_;
    const SortLayout layout = layout_;
    const MutableIndices col = args_.col;
    int64_t duplicates = 0;
    for (int64_t i = 1; i < count; ++i) {
      duplicates += (words[i] ^ words[i - 1]) >> layout.entry_bits == 0;
    }
    for (int64_t i = 0; i < count; ++i) {
      col.set(start + i, field_of(words[i], layout.entry_bits, layout.column_bits));
    }
    std::transform(words, words + count, args_.order + start,
                   [=](Word word) { return field_of(word, 0, layout.entry_bits); });
    return duplicates > 0;
  }

  const CoalesceArgs& args_;
  SortLayout layout_;
  Scratch<Word> storage_;
  int64_t capacity_ = 0;
  Word* words_ = nullptr;
  Word* spare_ = nullptr;
  int64_t count_ = 0;
  std::vector<int64_t> next_;  // where the next word with each digit goes
};

/// Returns whether there are duplicates.
bool sort_into_rows(const CoalesceArgs& args) {
  Word* words = reinterpret_cast<Word*>(args.order);
  const std::vector<int64_t> ends = deal(args, words);
  std::atomic<bool> has_duplicates = false;
  const int64_t cost = (args.entries + args.rows) / std::max<int64_t>(std::ssize(ends), 1);
  parallel_for_pieces(std::ssize(ends), 1, cost, [&](int64_t first, int64_t last) {
    BucketSorter sorter(args);
    for (int64_t bucket = first; bucket < last; ++bucket) {
      const int64_t start = bucket == 0 ? 0 : ends[bucket - 1];
      if (sorter.sort(bucket, start, {words + start, words + ends[bucket]})) {
        has_duplicates = true;
      }
    }
  });
  args.crow.set(args.rows, args.entries);
  return has_duplicates;
}

/// Keeps the first of each run of equal columns in a row, and returns how many are kept.
int64_t merge_duplicates(const CoalesceArgs args) {
  const Indices crow{args.crow.data, args.crow.is_64_bit};
  const Indices col{args.col.data, args.col.is_64_bit};
  int64_t kept = 0;
  for (int64_t row = 0, entry = 0; row < args.rows; ++row) {
    for (int64_t previous = -1, end = crow[row + 1]; entry < end; ++entry) {
      const int64_t column = col[entry];
      args.col.set(kept, column);
      args.starts[kept] = entry;
      kept += column != std::exchange(previous, column);
    }
    args.crow.set(row + 1, kept);
  }
  args.starts[kept] = args.entries;
  return kept;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const CoalesceArgs& args) {
  *args.has_repeats = sort_into_rows(args);
  *args.nnz = *args.has_repeats && args.starts != nullptr ? merge_duplicates(args) : args.entries;
}

}  // namespace sparseloom
