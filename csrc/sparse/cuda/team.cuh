// The threads that work on one row of a CSR matrix, or on one part of a very long row.
#pragma once

#include <cstddef>

#include "csrc/core/cuda/reduce.cuh"

namespace sparseloom::cuda {

/// A team without a row gets an empty one, since it must still take part in its warp's shuffles.
struct Row {
  bool exists = false;
  int64_t index = 0;
  int64_t begin = 0;
  int64_t length = 0;
};

/// What an op does once every part of a split row has been through it.
enum class Join {
  Nothing,  // Its entries are independent.
  Once,     // It runs on an empty row, to write the row's totals.
  EachPart  // It runs on each part again, since the entries need the totals.
};

/// Room for what one column of a part hands on.
struct alignas(16) PartStates {
  std::byte slots[2][48];
};

struct Split {
  int parts = 1;
  int part = 0;
  bool is_joining = false;
  PartStates* states = nullptr;  // this column's, of the first part
  int stride = 0;                // to those of the next
};

/// `depth x width` threads. A row's entries are dealt out to the `depth` slices, and the `width`
/// columns read neighbouring heads or features.
template <bool is_block>
struct Team {
  int width_bits;
  int depth_bits;
  Split split = {};

  __device__ int width() const { return 1 << width_bits; }
  __device__ int depth() const { return 1 << depth_bits; }
  __device__ int column() const { return threadIdx.x & (width() - 1); }
  __device__ int slice() const { return (threadIdx.x >> width_bits) & (depth() - 1); }
  __device__ bool is_split() const { return is_block && split.parts > 1; }

  /// How many of the row's entries this slice has: `slice()`, `slice() + depth()`, and so on.
  __device__ int64_t steps(const Row& row) const {
    return (row.length + (depth() - 1 - slice())) >> depth_bits;
  }

  /// Combines the slices of each column. All teams of a warp must call this together.
  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) const {
    if constexpr (is_block) {
      return block_reduce(value, combine, width());
    } else {
      return warp_reduce(value, combine, width() << depth_bits, width());
    }
  }

  /// Turns the `state` that the team has reached into that of its whole row, or returns false if
  /// the other parts are not done yet. `merge` combines the slices' states, as `reduce` does, and
  /// `nothing` is that of no entries. The order is fixed.
  template <typename State, typename Merge>
  __device__ bool join(State& state, const State& nothing, const Merge& merge, int slot = 0) const {
    static_assert(sizeof(State) <= sizeof(PartStates::slots[0]));
    if (!is_split()) {
      return true;
    }
    const auto state_of = [&](int64_t part) -> State& {
      return *reinterpret_cast<State*>(split.states[part * split.stride].slots[slot]);
    };
    if (!split.is_joining) {
      if (slice() == 0) {
        state_of(split.part) = state;
      }
      return false;
    }
    state = nothing;
#pragma unroll 1
    for (int first = 0; first < split.parts; first += depth() - 1) {
      const int part = first + slice() - 1;  // The first slice carries the earlier ones.
      state = merge(slice() == 0 ? state : part < split.parts ? state_of(part) : nothing);
    }
    return true;
  }

  template <typename T>
  __device__ bool join_sums(T& sums, int slot = 0) const {
    return join(sums, T{}, [&](const T& own) { return reduce(own, Sum()); }, slot);
  }
};

}  // namespace sparseloom::cuda
