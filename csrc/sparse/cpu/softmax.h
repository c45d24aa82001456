// The softmax of a block; see row_blocks.h for how it reaches the rows.
#pragma once

#include <cmath>

#include "csrc/sparse/cpu/row_blocks.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

// Loops that read and loops that write take turns, so both fetch ahead to keep memory busy.
template <typename T>
C10_ALWAYS_INLINE Vec<T> load_input(const T* element) {
  prefetch_ahead(element);
  return load(element);
}

template <typename T>
C10_ALWAYS_INLINE void store_result(T* element, Vec<T> values) {
  prefetch_ahead(element);
  store(element, values);
}

/// The textbook form, which subtracts the row's maximum.
template <bool log, typename T, typename Row>
C10_NOINLINE void shifted_softmax(const Row row, const T* x, T* y) {
  const Vec<T> shift = softmax_shift(row.max(x));
  const auto power = [&](int64_t i) { return exp_lanes(load(x + i) - shift); };
  const Vec<T> sum = row.sum(power);
  const Vec<T> total = Vec<T>::blendv(sum, Vec<T>(1), sum == Vec<T>(0));
  if constexpr (log) {
    std::array<T, kLanes<T>> logs;
    total.store(logs.data());
    const int64_t distinct = row.distinct_lanes();
    for (int64_t lane = 0; lane < distinct; ++lane) {
      logs[lane] = std::log(logs[lane]);
    }
    for (int64_t lane = distinct; distinct > 1 && lane < kLanes<T>; ++lane) {
      logs[lane] = logs[lane - distinct];
    }
    const Vec<T> log_total = distinct == 1 ? Vec<T>(logs[0]) : load(logs.data());
    row.for_each([&](int64_t i) { store(y + i, load(x + i) - shift - log_total); });
  } else {
    row.for_each([&](int64_t i) { store(y + i, power(i) / total); });
  }
}

/// A product with an inverse in two parts is as exact as a quotient.
template <typename T>
struct Inverse {
  Inverse() = default;
  explicit Inverse(Vec<T> total)
      : high(Vec<T>(1) / total), low(at::vec::fmadd(high, total.neg(), Vec<T>(1)) * high) {}

  Vec<T> times(Vec<T> x) const { return at::vec::fmadd(x, high, x * low); }

  Vec<T> high;
  Vec<T> low;
};

template <typename T, typename Row>
C10_ALWAYS_INLINE void divide(const Row& row, const T* powers, Vec<T> total, T* y) {
  if (kIsa == Isa::DEFAULT || row.end - row.begin <= 16 * kLanes<T>) {
    return row.for_each([&](int64_t i) { store_result(y + i, load(powers + i) / total); });
  }
  const Inverse<T> inverse(total);
  row.for_each([&](int64_t i) { store_result(y + i, inverse.times(load(powers + i))); });
}

/// A row whose plain exponentials sum to between these needs no shift, and nearly all do.
constexpr double kSmallestTotal = 0x1p-16;
constexpr double kLargestTotal = 0x1p100;

/// Any other row gets its result here.
template <typename T, typename Row>
C10_ALWAYS_INLINE bool is_left_to_divide(const Row& row, Vec<T> total, const T* x, T* y) {
  const Vec<T> moderate = (total > Vec<T>(kSmallestTotal)) & (total < Vec<T>(kLargestTotal));
  const unsigned immoderate = (moderate & Vec<T>(1)).zero_mask();
  if ((immoderate & ((1U << row.distinct_lanes()) - 1)) == 0) {
    return true;
  }
  if (row.begin < row.end) {
    shifted_softmax</*log=*/false>(row, x, y);
  }
  return false;
}

/// With no shift, the exponentials are one loop with no regard for where rows end.
template <typename T>
C10_NOINLINE void softmax_block(const Block block, const T* x, T* powers, T* y) {
  int64_t ready = 0;
  const auto exponentiate_up_to = [&](int64_t end) __attribute__((always_inline)) {
    for (; ready < end; ready += kLanes<T>) {
      store(powers + ready, exp_lanes(load_input(x + ready)));
    }
  };
  const auto power = [=](int64_t i) { return load(powers + i); };
  if (block.heads > 1) {
    exponentiate_up_to(block.size);
    return block.for_each_row<T>([=](const auto& row) {
      if (const Vec<T> total = row.sum(power); is_left_to_divide(row, total, x, y)) {
        divide(row, powers, total, y);
      }
    });
  }
  const auto write = [=](int64_t i, Vec<T> total) { store_result(y + i, power(i) / total); };
  for (int64_t first = block.first_row; first < block.last_row; first += ShortRows<T>::kMost) {
    const int64_t last = std::min(first + ShortRows<T>::kMost, block.last_row);
    exponentiate_up_to(block.crow[last] - block.start);
    const ShortRows<T> rows(block, first, power);
    if (rows.are_sums_between(kSmallestTotal, kLargestTotal)) {
      rows.write_all(write);
      continue;
    }
    rows.for_each([=](const auto& row, Vec<T> total) {
      if (is_left_to_divide(row, total, x, y)) {
        row.for_each([&](int64_t i) { write(i, total); });
      }
    });
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
