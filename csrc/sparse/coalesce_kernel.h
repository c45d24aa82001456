#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "csrc/core/kernel.h"

namespace sparseloom {

/// Enough to tell `count` numbers apart.
inline int bits_for(int64_t count) {
  return static_cast<int>(std::bit_width<uint64_t>(std::max<int64_t>(count, 1) - 1));
}

/// How an entry is packed into a word, from the lowest bits up. Its bucket stands for the rest of
/// its row.
struct SortLayout {
  int entry_bits;
  int column_bits;
  int row_bits;
  int64_t buckets;

  /// Nothing if a word is too narrow.
  static std::optional<SortLayout> of(int64_t entries, int64_t rows, int64_t columns) {
    constexpr int64_t kBucketEntries = 8192;
    constexpr int kFastBucketBits = 11;
    constexpr int kMostBucketBits = 16;
    const int room = 63 - bits_for(entries) - bits_for(columns);
    const int wanted =
        std::min(bits_for(std::max(entries, rows) / kBucketEntries), kFastBucketBits);
    const int row_bits = std::min(std::max(bits_for(rows) - wanted, 0), room);
    if (row_bits < 0 || bits_for(rows) - row_bits > kMostBucketBits) {
      return std::nullopt;
    }
    return {
        {bits_for(entries), bits_for(columns), row_bits, ceil_div(rows, int64_t{1} << row_bits)}};
  }
};

/// Sorts checked coordinates into a pattern, stably, and may merge those that are equal. Only for
/// the CPU, where torch's sort and the passes around it take several times as long.
struct CoalesceArgs {
  Indices entry_rows;     // [entries]
  Indices entry_columns;  // [entries]
  int64_t entries;
  int64_t rows;
  SortLayout layout;
  MutableIndices crow;  // [rows + 1]
  MutableIndices col;   // [entries], of which the first `nnz` count
  int64_t* order;       // [entries], which sorts them
  /// [entries + 1], of each distinct one in `order`; set if not all are. Null to merge none.
  int64_t* starts;
  int64_t* nnz;
  bool* has_repeats;
  int64_t threads;
};

}  // namespace sparseloom
