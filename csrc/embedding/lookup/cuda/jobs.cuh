// How one launch serves many tables or features.
#pragma once

#include <vector>

#include "csrc/core/cuda/launch.cuh"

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

}  // namespace sparseloom::cuda
