// Maps the values of a CSR matrix with one head, reading them once and in order.
//
// A block takes a window (window.cuh) of whole rows. Only the last of them can overrun it, and the
// block then takes that row as in rows.cuh, unless it is long enough to be split.
#pragma once

#include "csrc/sparse/cuda/rows.cuh"
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/cuda/window.cuh"

namespace sparseloom::cuda {
namespace detail {

/// Where a window's rows start, and where the row before them does.
struct WindowStart {
  int64_t row;
  int64_t entry;
  int64_t entry_of_previous_row;
};

/// Windows start at equal steps of this, so that a stretch of empty rows is shared out too.
__host__ __device__ constexpr int64_t work_before(int64_t row, int64_t entry) {
  return entry + row / 4;
}

/// The rest of a window is room for its last row.
template <typename M>
constexpr int64_t kWorkPerWindow = Window<M>::kEntries * 7 / 8;

/// A warp for each window, and one for the end.
template <typename M>
__device__ void find_windows(Indices crow, int64_t rows, int64_t windows, WindowStart* starts,
                             LongRows::Counts* counts) {
  if (thread_index() == 0 && counts != nullptr) {
    *counts = {};
  }
  const int64_t window = thread_index() / kWarpSize;
  if (window > windows) {
    return;
  }
  const int64_t row = warp_partition_point(
      0, rows, [&](int64_t i) { return work_before(i, crow[i]) < window * kWorkPerWindow<M>; });
  if (lane_index() == 0) {
    starts[window] = {row, crow[row], row == 0 ? 0 : crow[row - 1]};
  }
}

/// Calls `body(step)` for each of a thread's places among the `left` entries from its first.
template <int steps, typename Body>
__device__ void for_each_inside(int left, const Body& body) {
  if (__all_sync(kAllLanes, left > (steps - 1) * kWarpSize)) {
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      body(step);
    }
    return;
  }
#pragma unroll
  for (int step = 0; step < steps; ++step) {
    if (step * kWarpSize < left) {
      body(step);
    }
  }
}

template <typename T, size_t inputs, typename Op>
__device__ void map_window(const Op& op, Indices crow, const WindowStart* starts,
                           const LongRows& long_rows,
                           const std::array<const void*, inputs>& sources, void* destination) {
  using M = Math<T>;
  constexpr int kSteps = Window<M>::kSteps;
  const WindowStart start = starts[blockIdx.x];
  const WindowStart next = starts[blockIdx.x + 1];
  if (start.entry == next.entry) {
    return;
  }
  const int64_t origin = start.entry / kWarpSize * kWarpSize;
  const bool overruns = next.entry - origin > Window<M>::kEntries;
  const int64_t first = origin + Window<M>::place(0);
  const auto left = static_cast<int>((overruns ? next.entry_of_previous_row : next.entry) - first);

  // These loads are in flight while the window reads its rows.
  std::array<typename Window<M>::Values, inputs> values{};
  for_each_inside<kSteps>(left, [&](int step) {
#pragma unroll
    for (size_t input = 0; input < inputs; ++input) {
      values[input][step] = read<T>(sources[input], first + step * kWarpSize);
    }
  });
  const Window<M> window(crow, start.row, next.row - overruns, origin);
#pragma unroll
  for (auto& input : values) {
    Window<M>::to_neighbours(input);
  }
  auto results = op(window, values);
  Window<M>::to_places(results);
  for_each_inside<kSteps>(left, [&](int step) {
    if (step > 0 || first >= start.entry) {
      write<T>(destination, first + step * kWarpSize, results[step]);
    }
  });
  const int64_t length = next.entry - next.entry_of_previous_row;
  if (length > long_rows.part_length()) {
    if (threadIdx.x == 0) {
      long_rows.add(next.row - 1, length);
    }
  } else if (overruns) {
    op(Team<true>{0, kBlockBits}, Row{true, next.row - 1, next.entry_of_previous_row, length}, 0);
  }
}

}  // namespace detail

/// Writes `op(window, values)` to `destination`, where `values` holds each of the `sources`. A row
/// that is too long for a window goes to `op(team, row, 0)`, as in `for_each_row`.
template <typename T, size_t inputs, typename Op>
void map_windows(CudaContext& context, Indices crow, int64_t rows, int64_t nnz,
                 const std::array<const void*, inputs>& sources, void* destination, const Op& op) {
  using M = Math<T>;
  const int64_t windows = ceil_div(detail::work_before(rows, nnz), detail::kWorkPerWindow<M>);
  auto* starts = context.scratch<detail::WindowStart>(windows + 1);
  const LongRows long_rows(context, crow, nnz, tiling_for(1), LongRows::part_length_for(nnz));
  launch<detail::find_windows<M>>(context, grid_for((windows + 1) * kWarpSize), crow, rows, windows,
                                  starts, long_rows.counts());
  launch<detail::map_window<T, inputs, Op>, Op::kResidentWindows>(
      context, {windows}, op, crow, starts, long_rows, sources, destination);
  long_rows.run(context, op);
}

}  // namespace sparseloom::cuda
