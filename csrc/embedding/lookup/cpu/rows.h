// What the embedding kernels share in handling rows.
#pragma once

#include <cstring>
#include <utility>

#include "csrc/core/cpu/vec.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Processors with AVX-512 also have room for more requests to memory.
constexpr bool kHasLongQueue = kIsa == Isa::AVX512;

/// How many rows ahead of its use a row is requested from memory, which happens twice.
struct Lookahead {
  int64_t far;
  int64_t near;
};

template <typename T>
constexpr Lookahead rows_ahead(int64_t dim) {
  constexpr int64_t kLinesAhead = kHasLongQueue ? 256 : 128;
  const int64_t rows =
      std::clamp<int64_t>(kLinesAhead * kCacheLine / (dim * int64_t{sizeof(T)}), 8, 192);
  return {rows, rows / (kHasLongQueue ? 4 : 2)};
}

/// Calls `body(dim)`, with a constant for the usual widths of float32 rows. A processor overlaps
/// only as many cache misses as fit in its window of instructions, so loops around short rows
/// matter.
template <typename T, typename Body>
void with_width(int64_t dim, const Body& body) {
  if constexpr (std::is_same_v<T, float> && kIsa != Isa::DEFAULT) {
    switch (dim) {
      case 16:
        return body(std::integral_constant<int64_t, 16>{});
      case 32:
        return body(std::integral_constant<int64_t, 32>{});
      case 64:
        return body(std::integral_constant<int64_t, 64>{});
      default:
        break;
    }
  }
  body(dim);
}

/// A row of no constant width may start anywhere in a line, and so reach into one more.
template <Into cache, typename T, typename Width>
C10_ALWAYS_INLINE void prefetch_row(const T* row, Width dim) {
  prefetch<cache>(row, dim);
  if constexpr (std::is_integral_v<Width>) {
    prefetch<cache>(row + dim - 1);
  }
}

/// The far one of a row's two requests. With a long queue it is for the whole row, since a
/// processor may drop either request. With a short one it only has the row's page translated.
template <typename T, typename Width>
C10_ALWAYS_INLINE void prefetch_far(const T* row, Width dim) {
  if constexpr (kHasLongQueue) {
    prefetch_row<Into::L2>(row, dim);
  } else {
    prefetch<Into::L2>(row);
  }
}

template <int count, typename T>
C10_ALWAYS_INLINE Few<Math<T>, count> load_few(const T* data) {
  Few<Math<T>, count> values{};
  if constexpr (std::is_same_v<T, Math<T>>) {
    std::memcpy(&values, data, sizeof(values));
  } else {
    for (int i = 0; i < count; ++i) {
      values[i] = static_cast<Math<T>>(data[i]);
    }
  }
  return values;
}

template <typename M, typename Values>
C10_ALWAYS_INLINE void store_few(M* data, Values values) {
  std::memcpy(data, &values, sizeof(values));
}

/// Covers less than a vector of columns by calls of `use(first, count)`, whose counts are constant
/// powers of two. A masked vector would wait for the line past the row's end.
template <typename T, int count = kLanes<T> / 2, typename Use>
C10_ALWAYS_INLINE void for_rest_of_row(int64_t column, int64_t dim, const Use& use) {
  if constexpr (count > 0) {
    if (dim - column >= count) {
      use(std::exchange(column, column + count), std::integral_constant<int, count>{});
    }
    for_rest_of_row<T, count / 2>(column, dim, use);
  }
}

/// Copies a row, widening it to its math type.
template <typename T>
C10_ALWAYS_INLINE void widen_row(const T* row, int64_t dim, Math<T>* out) {
  int64_t column = 0;
  for (; column + 2 * kLanes<T> <= dim; column += 2 * kLanes<T>) {
    const Vec<T> first = sparseloom::load(row + column);
    const Vec<T> second = sparseloom::load(row + column + kLanes<T>);
    store(out + column, first);
    store(out + column + kLanes<T>, second);
  }
  if (column + kLanes<T> <= dim) {
    store(out + column, sparseloom::load(row + column));
    column += kLanes<T>;
  }
  for_rest_of_row<T>(column, dim, [=](int64_t first, auto count) __attribute__((always_inline)) {
    store_few(out + first, load_few<count>(row + first));
  });
}

template <typename M>
C10_ALWAYS_INLINE void add_row(const M* row, M weight, int64_t dim, M* sum) {
  int64_t column = 0;
  for (; column + kLanes<M> <= dim; column += kLanes<M>) {
    store(sum + column, at::vec::fmadd(Vec<M>(weight), load(row + column), load(sum + column)));
  }
  for_rest_of_row<M>(column, dim, [=](int64_t first, auto count) __attribute__((always_inline)) {
    store_few(sum + first, load_few<count>(sum + first) + weight * load_few<count>(row + first));
  });
}

/// Whether all are within `limit`, which NaN is not.
template <typename M>
bool are_within(const M* values, int64_t count, M limit) {
  at::vec::int_same_size_t<M> outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    outside |= !(std::abs(values[i]) <= limit);
  }
  return outside == 0;
}

template <typename M>
C10_ALWAYS_INLINE void divide_row(M* row, int64_t dim, M divisor) {
  if (divisor != 1) {
    for (int64_t column = 0; column < dim; ++column) {
      row[column] = divisor == 0 ? 0 : row[column] / divisor;
    }
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
