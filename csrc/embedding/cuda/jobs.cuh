// How one launch serves many tables or features.
#pragma once

#include <sparseloom/core/cuda/launch.cuh>

#include <bit>
#include <vector>

namespace sparseloom::cuda {
namespace detail {

template <typename T>
struct Parcel {
  static constexpr int kCapacity = 3840 / sizeof(T);
  T items[kCapacity];
};

template <typename T>
__device__ void unpack(const Parcel<T>& parcel, int count, T* out) {
  if (const int64_t i = thread_index(); i < count) {
    out[i] = parcel.items[i];
  }
}

}  // namespace detail

/// Copies descriptions to the device as kernel parameters. Unlike a copy from host memory, that
/// never waits, and a CUDA graph captures the values.
template <typename T>
const T* upload(CudaContext& context, const std::vector<T>& items) {
  T* out = context.scratch<T>(std::ssize(items));
  for (size_t first = 0; first < items.size(); first += detail::Parcel<T>::kCapacity) {
    detail::Parcel<T> parcel{};
    const int count = std::min<size_t>(items.size() - first, detail::Parcel<T>::kCapacity);
    std::copy_n(&items[first], count, parcel.items);
    launch<detail::unpack<T>>(context, grid_for(count), parcel, count, out + first);
  }
  return out;
}

/// The index of the last item whose `first` is at most `position`.
template <typename T>
__device__ int owner_of(const T* items, int count, int64_t position) {
  int low = 0;
  while (count - low > 1) {
    const int middle = (low + count) / 2;
    (items[middle].first <= position ? low : count) = middle;
  }
  return low;
}

/// A row is spread over a group of lanes. In one pass, a lane holds this many of its columns, which
/// are a group's width apart so that each load is coalesced.
constexpr int kColumnsPerLane = 4;

inline int lanes_for(int64_t dim) {
  const auto at_least = [](int64_t n) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(n)); };
  const int64_t one_sector = std::min<int64_t>(at_least(dim), 8);
  return std::clamp<int64_t>(at_least(ceil_div(dim, kColumnsPerLane)), one_sector, kWarpSize);
}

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
};

}  // namespace sparseloom::cuda
