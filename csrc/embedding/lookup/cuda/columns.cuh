// How a group of lanes holds a row of a table.
#pragma once

#include <array>

#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

/// In one pass, a lane holds this many neighbouring columns, which it moves at once if it can.
constexpr int kColumnsPerLane = 4;
/// A group loads this many rows before it uses the first, so that it waits for memory only once.
template <typename T>
constexpr int kRowsInFlight = 16 / sizeof(Math<T>);

inline int lanes_for(int64_t dim) { return 1 << lane_bits(ceil_div(dim, kColumnsPerLane)); }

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
      if (first + i < dim) {
        body(i, first + i);
      }
    }
  }

  template <typename T>
  using Stored = Pack<T, kColumnsPerLane>;

  template <typename T>
  __device__ bool is_packed(const T* row) const {
    return first + kColumnsPerLane <= dim &&
           reinterpret_cast<uintptr_t>(row) % sizeof(Stored<T>) == 0;
  }

  /// Zeros if `row` is null. It converts nothing, so it need not wait for memory.
  template <typename T>
  __device__ Stored<T> request(const T* row) const {
    Stored<T> values{};
    if (row != nullptr && is_packed(row)) {
      values = load_pack<kColumnsPerLane>(row + first);
    } else if (row != nullptr) {
      for_each([&](int i, int column) { values[i] = row[column]; });
    }
    return values;
  }

  template <typename T>
  __device__ static Held<Math<T>> widened(const Stored<T>& stored) {
    Held<Math<T>> values;
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      values[i] = static_cast<Math<T>>(stored[i]);
    }
    return values;
  }

  template <typename T>
  __device__ Held<Math<T>> load(const T* row) const {
    return widened<T>(request(row));
  }

  template <typename T>
  __device__ void store(T* row, const Held<Math<T>>& values) const {
    Stored<T> stored;
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      stored[i] = static_cast<T>(values[i]);
    }
    if (is_packed(row)) {
      store_pack(row + first, stored);
    } else {
      for_each([&](int i, int column) { row[column] = stored[i]; });
    }
  }
};

template <typename T>
struct WeightedRow {
  const T* values = nullptr;
  Math<T> weight = 0;
};

template <typename T>
__device__ auto load_rows(const WeightedRow<T> (&rows)[kRowsInFlight<T>], Columns columns) {
  Columns::Stored<T> stored[kRowsInFlight<T>];
#pragma unroll
  for (int row = 0; row < kRowsInFlight<T>; ++row) {
    stored[row] = columns.request(rows[row].values);
  }
  std::array<Held<Math<T>>, kRowsInFlight<T>> values;
#pragma unroll
  for (int row = 0; row < kRowsInFlight<T>; ++row) {
    values[row] = Columns::widened<T>(stored[row]);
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
