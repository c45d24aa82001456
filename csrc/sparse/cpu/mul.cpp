// Threads take equal ranges of the flat [nnz, heads] values, whatever runs those cross.
#include <ranges>
#include <vector>

#include "csrc/core/cpu/map.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/mul_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Calls `body(run, begin, end)` for each run's part of the elements [begin, end).
template <typename Body>
void for_each_run(const Runs& runs, int64_t begin, int64_t end, const Body& body) {
  int64_t run =
      *std::ranges::partition_point(std::views::iota(int64_t{0}, runs.count),
                                    [&](int64_t i) { return runs.start(i + 1) <= begin; });
  for (; begin < end; ++run) {
    const int64_t stop = std::min(end, runs.start(run + 1));
    body(run, begin, stop);
    begin = stop;
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MulArgs& args) {
  dispatch_all(args.dtype, [&]<typename T>() {
    parallel_for(args.runs.nnz * args.runs.heads, 1, [&](int64_t first, int64_t last) {
      for_each_run(args.runs, first, last, [&](int64_t run, int64_t begin, int64_t end) {
        const Math<T> factor = static_cast<const Math<T>*>(args.factors)[run];
        map_elements(
            end - begin, static_cast<T*>(args.out) + begin,
            [factor](Math<T> value) { return value * factor; },
            static_cast<const T*>(args.values) + begin);
      });
    });
  });
}

// Each piece of each run has a sum of its own, so the result does not depend on the threads.
template <>
void run_cpu<kIsa>(const MulBackwardArgs& args) {
  constexpr int64_t kPiece = 4096;
  const Runs& runs = args.runs;
  const int64_t elements = runs.nnz * runs.heads;
  const int64_t pieces = ceil_div(elements, kPiece);
  dispatch_floating(args.dtype, [&]<typename T>() {
    std::vector<double> sums(pieces + runs.count);  // (piece, run) is at piece + run
    parallel_for(pieces, kPiece, [&](int64_t first, int64_t last) {
      for (int64_t piece = first; piece < last; ++piece) {
        for_each_run(runs, piece * kPiece, std::min(elements, (piece + 1) * kPiece),
                     [&](int64_t run, int64_t begin, int64_t end) {
                       sums[piece + run] =
                           dot(static_cast<const T*>(args.values) + begin,
                               static_cast<const T*>(args.grad_out) + begin, end - begin);
                     });
      }
    });
    for (int64_t run = 0; run < runs.count; ++run) {
      double total = 0;
      const int64_t end = runs.start(run + 1);
      for (int64_t piece = runs.start(run) / kPiece; piece * kPiece < end; ++piece) {
        total += sums[piece + run];
      }
      static_cast<Math<T>*>(args.grad_factors)[run] = static_cast<Math<T>>(total);
    }
  });
}

}  // namespace sparseloom
