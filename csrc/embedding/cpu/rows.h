// What the embedding kernels share in handling rows.
#pragma once

#include <sparseloom/core/cpu/vec.h>

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// How many rows ahead of its use a row is requested from memory. A processor drops a request when
/// its queue is full, so there are two.
struct Lookahead {
  int64_t far;
  int64_t near;
};

template <typename T>
constexpr Lookahead rows_ahead(int64_t dim) {
  constexpr int64_t kLinesAhead = 256;
  const int64_t rows =
      std::clamp<int64_t>(kLinesAhead * kCacheLine / (dim * int64_t{sizeof(T)}), 8, 96);
  return {rows, rows / 4};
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
  for (; column < dim; ++column) {
    out[column] = static_cast<Math<T>>(row[column]);
  }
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
