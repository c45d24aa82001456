// How a group of lanes holds a row of a table.
#pragma once

#include <array>
#include <bit>

#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

/// In one pass, a lane holds this many columns. They are a group's width apart, so that each load
/// is coalesced.
constexpr int kColumnsPerLane = 4;
/// A group loads this many rows before it uses the first, so that it waits for memory only once.
template <typename T>
constexpr int kRowsInFlight = 16 / sizeof(Math<T>);

inline int lanes_for(int64_t dim) {
  const auto at_least = [](int64_t n) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(n)); };
  const int64_t one_sector = std::min<int64_t>(at_least(dim), 8);
  return std::clamp<int64_t>(at_least(ceil_div(dim, kColumnsPerLane)), one_sector, kWarpSize);
}

template <typename M>
using Held = std::array<M, kColumnsPerLane>;

/// The columns that one lane holds in one pass over a row.
struct Columns {
  int first;
  int lanes;
  int dim;

  __device__ bool any() const { return first < dim; }
  __device__ void advance() { first += kColumnsPerLane * lanes; }

  /// Calls `body(i, column)` for each, where `i` is its place in the lane's registers.
  template <typename Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      if (first + i * lanes < dim) {
        body(i, first + i * lanes);
      }
    }
  }

  /// Zeros if `row` is null.
  template <typename T>
  __device__ Held<Math<T>> load(const T* row) const {
    Held<Math<T>> values{};
    if (row != nullptr) {
      for_each([&](int i, int column) { values[i] = static_cast<Math<T>>(row[column]); });
    }
    return values;
  }

  template <typename M>
  __device__ void store(M* row, const Held<M>& values) const {
    for_each([&](int i, int column) { row[column] = values[i]; });
  }
};

template <typename T>
struct WeightedRow {
  const T* values = nullptr;
  Math<T> weight = 0;
};

template <typename T>
__device__ auto load_rows(const WeightedRow<T> (&rows)[kRowsInFlight<T>], Columns columns) {
  std::array<Held<Math<T>>, kRowsInFlight<T>> values;
#pragma unroll
  for (int row = 0; row < kRowsInFlight<T>; ++row) {
    values[row] = columns.load(rows[row].values);
  }
  return values;
}

/// Adds the rows to `sums` in their order.
template <typename T>
__device__ void accumulate(Held<Math<T>>& sums, const WeightedRow<T> (&rows)[kRowsInFlight<T>],
                           Columns columns) {
  const auto values = load_rows(rows, columns);
#pragma unroll
  for (int row = 0; row < kRowsInFlight<T>; ++row) {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      sums[i] += rows[row].weight * values[row][i];
    }
  }
}

}  // namespace sparseloom::cuda
