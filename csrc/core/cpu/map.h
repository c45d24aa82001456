// Elementwise loops that are vectorised for every dtype.
#pragma once

#include "csrc/core/cpu/vec.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// `out[i] = formula(inputs[i]...)`, in the math type. A compiler would convert the 16-bit floats
/// one at a time, so those are widened and narrowed here. `out` must not overlap an input.
template <typename T, typename Formula, typename... Inputs>
C10_ALWAYS_INLINE void map_elements(int64_t count, T* __restrict out, const Formula formula,
                                    const Inputs*... inputs) {
  if constexpr (!std::is_same_v<T, Math<T>>) {
    using Lanes = std::array<Math<T>, kLanes<T>>;
    const auto on_lanes = [&](const auto&... lanes) __attribute__((always_inline)) {
      Lanes results;
#pragma GCC unroll 1  // Unrolled first, it would not be vectorised.
      for (int64_t lane = 0; lane < kLanes<T>; ++lane) {
        results[lane] = formula(lanes[lane]...);
      }
      return load(results.data());
    };
    if (count >= kLanes<T>) {
      for (int64_t next = 0; next < count; next += kLanes<T>) {
        const int64_t i = std::min(next, count - kLanes<T>);  // The last step overlaps another.
        store(out + i, on_lanes(std::bit_cast<Lanes>(sparseloom::load(inputs + i))...));
      }
      return;
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<T>(formula(Math<T>(inputs[i])...));
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
