// A stretch of consecutive entries that one block holds, a few neighbours to each thread. Its rows
// are reduced by a segmented scan, at a cost that hardly depends on their lengths.
#pragma once

#include <array>
#include <functional>

#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

/// The whole block must call the constructor and each method but `place`.
template <typename M>
class Window {
 public:
  static constexpr int kSteps = 64 / sizeof(M);  // entries of one thread
  static constexpr int kEntries = kBlockSize * kSteps;
  using Values = std::array<M, kSteps>;

  /// Rows `first` up to `last` lie in the window that starts at entry `origin`. What lies before
  /// and after them counts as two more rows.
  __device__ Window(Indices crow, int64_t first, int64_t last, int64_t origin) {
    Shared& memory = shared();
    memory.ends[threadIdx.x] = threadIdx.x == kBlockSize - 1 ? 1 << (kSteps - 1) : 0;
    __syncthreads();
    for (int row = threadIdx.x; row <= static_cast<int>(last - first); row += kBlockSize) {
      if (const auto end = static_cast<unsigned>(crow[first + row] - origin); end > 0) {
        atomicOr(&memory.ends[(end - 1) / kSteps], 1U << (end - 1) % kSteps);
      }
    }
    __syncthreads();
    const int lane = lane_index();
    const int warp = warp_index();
    const unsigned lanes = __ballot_sync(kAllLanes, memory.ends[threadIdx.x] != 0);
    if (lane == 0) {
      memory.lanes_with_ends[warp] = lanes;
    }
    __syncthreads();
    const unsigned warps =
        __ballot_sync(kAllLanes, lane < kWarps && memory.lanes_with_ends[lane] != 0);
    opening_lane_ = last_bit(lanes & ~above(lane));
    opening_warp_ = std::max(last_bit(warps & below(warp)), 0);
    if (const unsigned later_lanes = lanes & above(lane)) {
      closing_thread_ = warp * kWarpSize + first_bit(later_lanes);
    } else if (const unsigned later_warps = warps & above(warp)) {
      const int closing_warp = first_bit(later_warps);
      closing_thread_ = closing_warp * kWarpSize + first_bit(memory.lanes_with_ends[closing_warp]);
    }
  }

  /// Global memory is read and written with a warp's lanes side by side. This is the entry that the
  /// thread moves at `step`.
  __device__ static int place(int step) {
    return (warp_index() * kSteps + step) * kWarpSize + lane_index();
  }

  /// Exchanges the entries at a thread's places for its neighbouring ones.
  __device__ static void to_neighbours(Values& x) {
    for_each_place([&](int step, M& staged) { staged = x[step]; });
    for_each_neighbour([&](int step, M& staged) { x[step] = staged; });
  }

  __device__ static void to_places(Values& x) {
    for_each_neighbour([&](int step, M& staged) { staged = x[step]; });
    for_each_place([&](int step, M& staged) { x[step] = staged; });
  }

  /// Gives each entry `finish` of the total of `x` over its row.
  template <typename Combine, typename Finish = std::identity>
  __device__ Values reduce(Values x, Combine combine, M identity, Finish finish = {}) const {
    // A thread has a total for each row that it touches. They are in a bank of its own, since
    // registers cannot be indexed.
    Shared& memory = shared();
    const unsigned ends = memory.ends[threadIdx.x];
    M* const first = staging() + lane_index();
    M* totals[kSteps] = {first};
    M total = *first = x[0];
#pragma unroll
    for (int i = 1; i < kSteps; ++i) {
      totals[i] = first + __popc(ends << (kWarpSize - i)) * kWarpSize;
      total = totals[i] != totals[i - 1] ? x[i] : combine(total, x[i]);
      *totals[i] = total;
    }

    // Its first and last rows may be shared. The thread in which one ends has the whole total.
    M* const last = totals[kSteps - 1];
    const bool is_open = ends >> (kSteps - 1) == 0;
    *first = combine(carried_in(is_open ? total : identity, combine, identity), *first);
    memory.first_totals[threadIdx.x] = *first;
    __syncthreads();
    if (is_open) {
      *last = memory.first_totals[closing_thread_];
    }

    if constexpr (!std::is_same_v<Finish, std::identity>) {
#pragma unroll 1
      for (M* row = first; row <= last; row += kWarpSize) {
        *row = finish(*row);
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      x[i] = *totals[i];
    }
    __syncwarp();
    return x;
  }

 private:
  static constexpr int kWarps = kBlockSize / kWarpSize;
  static constexpr int kPack = kPackSize<M>;
  /// A gap of one pack after every second thread's entries keeps both orders free of conflicts.
  static constexpr int kStagedPerPair = 2 * kSteps + kPack;

  struct Shared {
    Pack<M, kPack> staging[kWarps][kWarpSize / 2 * kStagedPerPair / kPack];
    M first_totals[kBlockSize];
    M open_in_warp[kWarps];
    unsigned ends[kBlockSize];  // bit i: the thread's entry i is the last of its row
    unsigned lanes_with_ends[kWarps];
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ static M* staging() { return reinterpret_cast<M*>(shared().staging[warp_index()]); }
  __device__ static unsigned staged(unsigned entry) { return entry + entry / (2 * kSteps) * kPack; }
  __device__ static unsigned below(int bit) { return (1U << bit) - 1; }
  __device__ static unsigned above(int bit) { return ~1U << bit; }
  __device__ static int first_bit(unsigned bits) { return __ffs(bits) - 1; }
  /// -1 if there is none.
  __device__ static int last_bit(unsigned bits) { return kWarpSize - 1 - __clz(bits); }

  template <typename Body>
  __device__ static void for_each_place(const Body& body) {
    M* first = staging() + staged(lane_index());
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      body(step, first[staged(step * kWarpSize)]);
    }
    __syncwarp();
  }

  template <typename Body>
  __device__ static void for_each_neighbour(const Body& body) {
    auto* first = shared().staging[warp_index()] + staged(lane_index() * kSteps) / kPack;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      body(step, first[step / kPack][step % kPack]);
    }
    __syncwarp();
  }

  /// What earlier threads hold of this thread's first row, given what each leaves `open`.
  template <typename Combine>
  __device__ M carried_in(M open, Combine combine, M identity) const {
    const int lane = lane_index();
    const int reach = lane - std::max(opening_lane_, 0);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const M earlier = __shfl_up_sync(kAllLanes, open, distance);
      open = distance <= reach ? combine(earlier, open) : open;
    }
    if (lane == kWarpSize - 1) {
      shared().open_in_warp[warp_index()] = open;
    }
    __syncthreads();
    M before_warp = identity;
#pragma unroll 1
    for (int warp = opening_warp_; warp < warp_index(); ++warp) {
      before_warp = combine(before_warp, shared().open_in_warp[warp]);
    }
    open = __shfl_up_sync(kAllLanes, opening_lane_ < 0 ? combine(before_warp, open) : open, 1);
    return lane == 0 ? before_warp : open;
  }

  int opening_lane_;        // the last lane up to this one in which a row ends, or -1
  int opening_warp_;        // the last earlier warp in which one does, or 0
  int closing_thread_ = 0;  // the first later thread in which one does
};

}  // namespace sparseloom::cuda
