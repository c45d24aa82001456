// Sums for each column, made in a walk by rows. Each thread has its own.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/core/scratch.h"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Calls `body(begin, end, sums)` for ranges of rows. `out` gets the total of their `sums`.
template <typename T, typename Body>
void sum_into_columns(const PatternView& pattern, int64_t width, T* out, const Body& body) {
  const int64_t size = pattern.flat_columns() * width;
  std::map<int64_t, Scratch<T>> later_sums;  // in a fixed order, for the same bits each time
  std::mutex mutex;
  parallel_for_rows(pattern.crow, pattern.flat_rows(), width, [&](int64_t begin, int64_t end) {
    T* sums = out;
    if (begin > 0) {
      const std::scoped_lock lock(mutex);
      sums = (later_sums[begin] = make_scratch<T>(size)).get();
    }
    std::fill_n(sums, size, 0);
    body(begin, end, sums);
  });
  parallel_for(size, std::ssize(later_sums), [&](int64_t begin, int64_t end) {
    for (const auto& [row, sums] : later_sums) {
      std::transform(out + begin, out + end, sums.get() + begin, out + begin, std::plus());
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
