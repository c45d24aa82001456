// Shares out the rows of a CSR matrix, whose lengths are heavy-tailed and unknown to the host.
//
// A row is worked on by a team (team.cuh), which is
//   - a group of lanes sized to the mean row, for most rows;
//   - the whole warp, afterwards, for each of its rows that was too long for a group;
//   - one block or several (long_rows.cuh), for each row that was too long for a warp.
#pragma once

#include <array>

#include "csrc/core/cuda/dtype.cuh"
#include "csrc/sparse/cuda/long_rows.cuh"

namespace sparseloom::cuda {

/// The most entries that one lane of a group takes.
constexpr int kGroupSteps = 8;
/// The most entries that one lane of a warp takes, and that the warp takes in all.
constexpr int kWarpSteps = 256;
constexpr int kWarpEntries = 1024;

/// One column for each head.
inline Tiling tiling_for(int64_t heads) {
  const int width_bits = lane_bits(heads);
  return {width_bits, ceil_div(heads, 1 << width_bits)};
}

namespace detail {

struct RowSchedule {
  Indices crow;
  int64_t rows;
  Tiling tiling;
  int group_depth_bits;
  int group_limit;
  int warp_limit;
  LongRows long_rows;

  __device__ Row row(int64_t index) const {
    const int64_t begin = crow[index];
    return {true, index, begin, crow[index + 1] - begin};
  }
};

template <typename Op>
__device__ void run_short_rows(const Op& op, const RowSchedule& schedule) {
  Team<false> team{schedule.tiling.width_bits, schedule.group_depth_bits};
  const int group_bits = team.width_bits + team.depth_bits;
  const int64_t index = thread_index() >> group_bits;
  Row row = index < schedule.rows ? schedule.row(index) : Row{};

  const bool leads = team.column() == 0 && team.slice() == 0;
  const bool needs_warp = row.length > schedule.group_limit;
  const bool needs_block = row.length > schedule.warp_limit;
  if (leads && needs_block && blockIdx.y == 0) {
    schedule.long_rows.add(index, row.length);
  }
  unsigned waiting = __ballot_sync(kAllLanes, leads && needs_warp && !needs_block);
  if (needs_warp) {
    row = {};
  }
  while (true) {
    for (int64_t tile = blockIdx.y; tile < schedule.tiling.tiles; tile += gridDim.y) {
      op(team, row, tile);
    }
    if (waiting == 0) {
      return;
    }
    const int leader = __ffs(waiting) - 1;
    waiting &= waiting - 1;
    row = schedule.row((thread_index() - lane_index() + leader) >> group_bits);
    team.depth_bits = kWarpBits - team.width_bits;
  }
}

}  // namespace detail

/// Calls `op(team, row, tile)` on the device for every row and tile. `crow` goes from 0 to `nnz`.
/// `Op::kJoin` is for split rows, and `resident` is as for `launch`.
template <int resident = 0, typename Op>
void for_each_row(CudaContext& context, Indices crow, int64_t rows, int64_t nnz, Tiling tiling,
                  const Op& op) {
  if (rows == 0 || tiling.tiles == 0) {
    return;
  }
  // A group has room for twice the mean row.
  const int warp_depth_bits = kWarpBits - tiling.width_bits;
  const int depth_bits =
      std::min(lane_bits(ceil_div(2 * nnz, rows * kGroupSteps)), warp_depth_bits);
  const int warp_limit = std::min(kWarpSteps << warp_depth_bits, kWarpEntries);
  const int group_limit = depth_bits == warp_depth_bits ? warp_limit : kGroupSteps << depth_bits;
  const LongRows long_rows(context, crow, nnz, tiling, warp_limit);
  context.fill_zero(long_rows.counts(), long_rows.counts() != nullptr ? 1 : 0);
  const int64_t threads = rows << (tiling.width_bits + depth_bits);
  launch<detail::run_short_rows<Op>, resident>(
      context, {grid_for(threads).blocks, kBlockSize, tiling.blocks_y()}, op,
      detail::RowSchedule{crow, rows, tiling, depth_bits, group_limit, warp_limit, long_rows});
  long_rows.run(context, op);
}

/// One thread's share of a row in `[nnz, heads]` values, when columns are heads.
struct Share {
  template <bool is_block>
  __device__ Share(Team<is_block> team, const Row& row, int64_t tile, int64_t heads)
      : head(tile * team.width() + team.column()),
        count(head < heads ? team.steps(row) : 0),
        first((row.begin + team.slice()) * heads + head),
        stride(heads << team.depth_bits) {}

  /// Where its element number `step` is.
  __device__ int64_t operator[](int64_t step) const { return first + step * stride; }

  int64_t head;
  int64_t count;
  int64_t first;
  int64_t stride;
};

/// Replaces each place by the index there, unless `indices` is null. The loads are issued together.
template <size_t count>
__device__ void look_up(Indices indices, std::array<int64_t, count>& places) {
  const auto replace = [&](const auto* array) {
#pragma unroll
    for (int64_t& place : places) {
      place = array[place];
    }
  };
  if (indices.data != nullptr) {
    indices.is_64_bit ? replace(static_cast<const int64_t*>(indices.data))
                      : replace(static_cast<const int32_t*>(indices.data));
  }
}

/// Calls `body(step, load(index))` for a thread's first `steps` entries, with each one's index or,
/// if `indices` is null, its own number. It waits for memory twice for every four entries.
template <bool is_block, typename Load, typename Body>
__device__ void for_each_indexed(Team<is_block> team, const Row& row, int64_t steps,
                                 Indices indices, const Load& load, const Body& body) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int64_t step = 0; step < steps; step += kBatch) {
    const int64_t first = row.begin + team.slice() + (step << team.depth_bits);
    const auto count = static_cast<int>(std::min<int64_t>(steps - step, kBatch));
    std::array<int64_t, kBatch> places;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      places[i] = first + (i < count ? i * team.depth() : 0);
    }
    look_up(indices, places);
    decltype(load(0)) loaded[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) {
        loaded[i] = load(places[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) {
        body(step + i, loaded[i]);
      }
    }
  }
}

/// What a softmax subtracts from its scores, given the largest. A row of only minus infinity must
/// not turn into NaN.
template <typename M>
__device__ M softmax_shift(M largest) {
  return largest == -kInfinity<M> ? 0 : largest;
}

/// What a softmax knows of some entries. The sums are of powers that `largest` has shifted.
template <typename M, size_t count>
struct SoftmaxSums {
  M largest = -kInfinity<M>;
  std::array<M, count> sums{};

  /// Those of all slices.
  template <bool is_block>
  __device__ SoftmaxSums merged(Team<is_block> team) const {
    SoftmaxSums all{team.reduce(largest, Max()), sums};
    const M decay = std::exp(largest - softmax_shift(all.largest));
#pragma unroll
    for (M& sum : all.sums) {
      sum *= decay;
    }
    all.sums = team.reduce(all.sums, Sum());
    return all;
  }

  /// As `Team::join`.
  template <bool is_block>
  __device__ bool join(Team<is_block> team) {
    return team.join(*this, SoftmaxSums{},
                     [&](const SoftmaxSums& own) { return own.merged(team); });
  }
};

}  // namespace sparseloom::cuda
