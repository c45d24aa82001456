// A counting sort, in which each thread takes a range of the entries and has counters of its own.
// Its time goes into writes at random, so each entry makes one, of its row and its position at
// once.
#include <c10/macros/Macros.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Adding up the counters takes one thread, so they must be few beside the entries.
constexpr int64_t kEntriesPerCounter = 4;
constexpr int64_t kEntriesAhead = 16;

/// Calls `visit(entry, row, counters)` with the counters of the entry's matrix.
template <typename Position, typename Visit>
C10_NOINLINE void for_each_entry(const PatternView pattern, int64_t begin, int64_t end,
                                 Position* counters, const Visit visit) {
  for (int64_t row = row_of(pattern.crow, pattern.flat_rows(), begin); begin < end; ++row) {
    const int64_t matrix = pattern.batch == 1 ? 0 : row / pattern.rows;
    for (const int64_t stop = std::min(pattern.crow[row + 1], end); begin < stop; ++begin) {
      visit(begin, row - matrix * pattern.rows, counters + matrix * pattern.columns);
    }
  }
}

/// `Position` holds the number of entries, and `Index` is the type of the pattern's columns.
template <typename Position, typename Index>
void transpose(const TransposeArgs& args, const Index* col) {
  const PatternView pattern = args.pattern;
  const int64_t nnz = pattern.nnz;
  const int64_t columns = pattern.flat_columns();
  const int64_t parts = std::clamp<int64_t>(
      nnz / std::max(kEntriesPerCounter * columns, kGrainSize), 1, args.threads);
  std::vector<Position> counters(parts * columns);
  const auto in_parts = [&](const auto& visit) {
    parallel_for(parts, kGrainSize, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        for_each_entry(pattern, nnz * part / parts, nnz * (part + 1) / parts,
                       counters.data() + part * columns, visit);
      }
    });
  };

  in_parts([=](int64_t entry, int64_t /*row*/, Position* counts) { ++counts[col[entry]]; });
  Position start = 0;
  for (int64_t column = 0; column < columns; ++column) {
    args.crow.set(column, start);
    for (int64_t part = 0; part < parts; ++part) {
      start += std::exchange(counters[part * columns + column], start);
    }
  }
  args.crow.set(columns, nnz);

  int64_t* order = args.order;
  const int entry_bits = std::bit_width<uint64_t>(nnz);
  in_parts([=](int64_t entry, uint64_t row, Position* next) {
    __builtin_prefetch(next + col[std::min(entry + 2 * kEntriesAhead, nnz - 1)]);
    __builtin_prefetch(order + next[col[std::min(entry + kEntriesAhead, nnz - 1)]]);
    order[next[col[entry]]++] = static_cast<int64_t>(row << entry_bits | entry);
  });

  const bool rows_fit = entry_bits + std::bit_width<uint64_t>(pattern.rows) < 64;
  parallel_for(nnz, 1, [=, rows = args.col](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t entry = order[i] & ((int64_t{1} << entry_bits) - 1);
      rows.set(i, rows_fit ? order[i] >> entry_bits
                           : row_of(pattern.crow, pattern.flat_rows(), entry) % pattern.rows);
      order[i] = entry;
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const TransposeArgs& args) {
  const auto with = [&](const auto* col) {
    args.pattern.nnz <= INT32_MAX ? transpose<int32_t>(args, col) : transpose<int64_t>(args, col);
  };
  const Indices col = args.pattern.col;
  col.is_64_bit ? with(static_cast<const int64_t*>(col.data))
                : with(static_cast<const int32_t*>(col.data));
}

}  // namespace sparseloom
