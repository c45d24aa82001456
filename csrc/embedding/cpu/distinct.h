// Finds a feature's distinct rows in ascending order, with a bit for each row of the table.
#pragma once

#include <sparseloom/core/cpu/in_fours.h>
#include <sparseloom/embedding/cpu/rows.h>
#include <sparseloom/embedding/lookup_kernel.h>

#include <bit>
#include <utility>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Lists the id of each row, and returns their number. Unknown entries stay apart and in order,
/// since each is a sighting.
inline int64_t list_ids(const BagsView bags, DistinctRows distinct) {
  for_each_value(distinct.ranks, 0, bags.entries, [&](int64_t entry, int32_t rank) {
    if (rank == kNoRow && bags.rows[entry] == kUnknownRow) {
      rank = distinct.ranks[entry] = static_cast<int32_t>(distinct.count++);
      distinct.rows[rank] = kUnknownRow;
    }
    if (rank != kNoRow) {
      distinct.ids[rank] = distinct.entry_ids[entry];
    }
  });
  return distinct.count;
}

/// Fills in `distinct`. This leaves the memory bus idle, so it calls `meanwhile(entry)` for each.
template <typename Meanwhile>
C10_ALWAYS_INLINE void find_distinct(const BagsView bags, DistinctRows& distinct,
                                     const Meanwhile& meanwhile) {
  constexpr uint64_t kRowsPerWord = 64;
  // The first word is for kNoRow and kUnknownRow.
  const auto word_of = [](uint64_t row) { return (row + kRowsPerWord) / kRowsPerWord; };
  const auto bit_of = [](uint64_t row) { return uint64_t{1} << row % kRowsPerWord; };

  std::vector<uint64_t> words(word_of(distinct.limit) + 1);
  for_each_value(bags.rows, 0, bags.entries, [&, out = distinct](int64_t entry, int64_t row) {
    prefetch_ahead(bags.rows + entry);
    prefetch<Into::L2>(out.rows + entry);
    prefetch<Into::L2>(out.ranks + entry);
    words[word_of(row)] |= bit_of(row);
  });

  const auto rows_before = std::make_unique_for_overwrite<int32_t[]>(words.size());
  words[0] = 0;
  rows_before[0] = kNoRow;
  int32_t count = 0;
  for (size_t word = 1; word < words.size(); ++word) {
    rows_before[word] = std::exchange(count, count + std::popcount(words[word]));
  }
  distinct.count = distinct.known = count;

  const auto rank_entry = [&, out = distinct](int64_t entry,
                                              int64_t row) __attribute__((always_inline)) {
    const uint64_t lower = words[word_of(row)] & (bit_of(row) - 1);
    const int32_t rank = rows_before[word_of(row)] + std::popcount(lower);
    meanwhile(entry);
    out.ranks[entry] = rank;
    if (rank != kNoRow) {
      out.rows[rank] = row;
    }
  };
  for_each_value(bags.rows, 0, bags.entries, rank_entry);
  if (distinct.ids != nullptr) {
    distinct.count = list_ids(bags, distinct);
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
