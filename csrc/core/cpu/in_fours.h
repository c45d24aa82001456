// Most clouds turn on Speculative Store Bypass Disable: a load then waits until every earlier store
// knows its address. So a loop whose stores are steered by what it loads should load ahead.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Calls `use(i, values[i])`, reading four values at a time.
template <typename T, typename Use>
C10_ALWAYS_INLINE void for_each_value(const T* values, int64_t begin, int64_t end, const Use& use) {
  int64_t i = begin;
  for (; i + 4 <= end; i += 4) {
    const T first = values[i];
    const T second = values[i + 1];
    const T third = values[i + 2];
    const T fourth = values[i + 3];
    use(i, first);
    use(i + 1, second);
    use(i + 2, third);
    use(i + 3, fourth);
  }
  for (; i < end; ++i) {
    use(i, values[i]);
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
