// How one launch serves many tables or features.
#pragma once

#include <vector>

#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {

/// Descriptions of work, as a kernel's parameter. Unlike a copy from host memory, that never waits,
/// and a CUDA graph captures the values.
template <typename T>
class Jobs {
 public:
  Jobs(CudaContext& context, const std::vector<T>& jobs) : count_(static_cast<int>(jobs.size())) {
    if (count_ <= kHeld) {
      std::ranges::copy(jobs, held_);
      return;
    }
    spilled_ = context.scratch<T>(count_);
    for (int first = 0; first < count_; first += kPerParcel) {
      Parcel parcel{std::min(count_ - first, +kPerParcel), spilled_ + first};
      std::copy_n(&jobs[first], parcel.count, parcel.jobs);
      launch_despite_faults<unpack>(context, grid_for(parcel.count), parcel);
    }
  }

  __device__ int count() const { return count_; }
  __device__ const T& operator[](int i) const { return (count_ <= kHeld ? held_ : spilled_)[i]; }

  /// The index of the last job whose `first` is at most `position`.
  __device__ int owner_of(int64_t position) const {
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      ((*this)[middle].first <= position ? low : high) = middle;
    }
    return low;
  }

  /// More jobs than a launch should carry go ahead of it in these.
  static constexpr int kPerParcel = 32000 / sizeof(T);
  struct Parcel {
    int count;
    T* out;
    T jobs[kPerParcel];
  };
  __device__ static void unpack(const Parcel& parcel) {
    if (const int64_t i = thread_index(); i < parcel.count) {
      parcel.out[i] = parcel.jobs[i];
    }
  }

 private:
  static constexpr int kHeld = 8000 / sizeof(T);

  int count_;
  T* spilled_ = nullptr;
  T held_[kHeld]{};
};

}  // namespace sparseloom::cuda
