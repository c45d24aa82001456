// A second way to group and sum, for plain ids in a table with few rows for each of them. A bit for
// each row gives the ranks of the distinct rows, and the gradients are summed by rank as backward
// delivers them. That reads them from memory once, where a copy and a later sum read them twice.
#include <atomic>
#include <bit>
#include <vector>

#include "csrc/core/cpu/in_fours.h"
#include "csrc/core/parallel.h"
#include "csrc/core/scratch.h"
#include "csrc/embedding/lookup/cpu/rows.h"
#include "csrc/embedding/update/presum_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// The rank of each row among those that occur.
class RowRanks {
 public:
  /// This leaves the memory bus idle, so it calls `meanwhile(entry)` for each.
  RowRanks(const PresumJob& job, const auto& meanwhile)
      : words_(word_of(job.table_rows) + 1), rows_before_(words_.size()) {
    uint64_t* words = words_.data();
    for_each_value(job.bags.rows, 0, job.bags.entries, [&](int64_t entry, int64_t row) {
      meanwhile(entry);
      prefetch_ahead(job.bags.rows + entry);
      words[word_of(row)] |= bit_of(row);
    });
    has_unknown_ = (std::exchange(words[word_of(kNoRow)], 0) & bit_of(kUnknownRow)) != 0;
    rows_before_[word_of(kNoRow)] = kNoRow;
    int32_t count = 0;
    for (size_t word = word_of(0); word < words_.size(); ++word) {
      rows_before_[word] = std::exchange(count, count + std::popcount(words[word]));
    }
    count_ = count;
  }

  int64_t count() const { return count_; }
  bool has_unknown() const { return has_unknown_; }

  /// That of kNoRow and kUnknownRow is kNoRow.
  int32_t operator()(int64_t row) const {
    return rows_before_[word_of(row)] + std::popcount(words_[word_of(row)] & (bit_of(row) - 1));
  }

 private:
  static constexpr uint64_t kRowsPerWord = 64;
  static uint64_t word_of(uint64_t row) { return (row + kRowsPerWord) / kRowsPerWord; }
  static uint64_t bit_of(uint64_t row) { return uint64_t{1} << row % kRowsPerWord; }

  std::vector<uint64_t> words_;
  std::vector<int32_t> rows_before_;
  int64_t count_;
  bool has_unknown_;
};

/// Returns the number of ranks. Meanwhile it requests the first line of each gradient.
template <typename M>
C10_NOINLINE int64_t rank_entries(const PresumJob job, int32_t* ranks) {
  const auto request = [&](int64_t step) {
    prefetch<Into::L2>(static_cast<const M*>(job.upstream) + step / 2 * job.stride);
  };
  const RowRanks rank_of(job, request);
  for_each_value(job.bags.rows, 0, job.bags.entries,
                 [&](int64_t entry, int64_t row) __attribute__((always_inline)) {
                   request(job.bags.entries + entry);
                   ranks[entry] = rank_of(row);
                 });
  int64_t count = rank_of.count();
  for (int64_t entry = 0; rank_of.has_unknown() && entry < job.bags.entries; ++entry) {
    if (job.bags.rows[entry] == kUnknownRow) {
      ranks[entry] = static_cast<int32_t>(count++);
    }
  }
  return count;
}

template <typename M, typename Width>
C10_NOINLINE void sum_by_rank(const PresumJob job, const int32_t* ranks, Width dim) {
  const auto* upstream = static_cast<const M*>(job.upstream);
  const int64_t ahead = rows_ahead<M>(dim).far;
  const auto add_entry = [&](int64_t entry, int32_t rank) __attribute__((always_inline)) {
    prefetch_row<Into::L2>(upstream + (entry + ahead) * job.stride, dim);
    if (rank == kNoRow) {
      return;
    }
    job.rows[rank] = job.bags.rows[entry];
    if (job.ids != nullptr) {
      job.ids[rank] = job.entry_ids[entry];
    }
    if (job.sightings != nullptr) {
      ++job.sightings[rank];
    }
    add_row<M>(upstream + entry * job.stride, 1, dim, static_cast<M*>(job.sums) + rank * dim);
  };
  for_each_value(ranks, 0, job.bags.entries, add_entry);
}

/// Returns whether a sum overflowed, which leaves zeros.
template <typename M>
bool presum(PresumJob& job) {
  const auto ranks = make_scratch<int32_t>(job.bags.entries);
  job.count = rank_entries<M>(job, ranks.get());
  const std::span sums(static_cast<M*>(job.sums), job.count * job.dim);
  std::ranges::fill(sums, 0);
  with_width<M>(job.dim, [&](auto dim) { sum_by_rank<M>(job, ranks.get(), dim); });
  // Unknown entries may yet turn out to share a row.
  const auto unknown =
      job.ids != nullptr ? std::count(job.rows, job.rows + job.count, kUnknownRow) : 0;
  const M limit = std::numeric_limits<M>::max() * static_cast<M>(job.room / (unknown + 1.0));
  const bool overflow = !are_within(sums.data(), std::ssize(sums), limit);
  if (overflow) {
    std::ranges::fill(sums, 0);
  }
  return overflow;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const PresumArgs& args) {
  const int64_t cost = args.jobs.front().bags.entries * args.jobs.front().dim;
  parallel_for_pieces(std::ssize(args.jobs), 1, cost, [&](int64_t first, int64_t last) {
    for (PresumJob& job : args.jobs.subspan(first, last - first)) {
      dispatch_math(job.dtype, [&]<typename M>() {
        if (presum<M>(job)) {
          std::atomic_ref(*args.overflow) = true;
        }
      });
    }
  });
}

}  // namespace sparseloom
