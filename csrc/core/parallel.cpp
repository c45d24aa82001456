#include "csrc/core/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <ranges>

#if !defined(INTRA_OP_PARALLEL) && !defined(__clang_analyzer__)
#error "at::parallel_for would be serial: compile with OpenMP"
#endif

namespace sparseloom {

void parallel_for(int64_t count, int64_t cost, RangeBody body) {
  at::parallel_for(0, count, ceil_div(kGrainSize, std::max<int64_t>(cost, 1)), body);
}

void parallel_for_pieces(int64_t count, int64_t multiple, int64_t cost, RangeBody body) {
  constexpr int64_t kPiecesPerThread = 8;
  const int64_t piece =
      multiple *
      std::max<int64_t>(count / (multiple * kPiecesPerThread * at::get_num_threads()), 1);
  std::atomic<int64_t> next = 0;
  parallel_for(ceil_div(count, piece), piece * cost, [&](int64_t /*first*/, int64_t /*last*/) {
    for (int64_t begin = 0; (begin = next.fetch_add(piece)) < count;) {
      body(begin, std::min(begin + piece, count));
    }
  });
}

void parallel_for_rows(Indices crow, int64_t rows, int64_t cost, RangeBody body) {
  // A row counts as one more entry, so that runs of empty rows are shared out too.
  const auto first_row_from = [&](int64_t work) {
    const auto all = std::views::iota(int64_t{0}, rows + 1);
    return *std::ranges::partition_point(all, [&](int64_t row) { return crow[row] + row < work; });
  };
  parallel_for(crow[rows] + rows, cost, [&](int64_t begin, int64_t end) {
    const int64_t first = first_row_from(begin);
    const int64_t last = first_row_from(end);
    if (first < last) {
      body(first, last);
    }
  });
}

}  // namespace sparseloom
