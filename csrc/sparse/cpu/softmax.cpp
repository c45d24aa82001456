// The arithmetic of the softmax; see row_blocks.h for how it reaches the rows.
#include <cmath>

#include "csrc/sparse/cpu/row_blocks.h"
#include "csrc/sparse/softmax_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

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
    for (int64_t lane = 0; lane < row.distinct_lanes(); ++lane) {
      logs[lane] = std::log(logs[lane]);
    }
    const Vec<T> log_total = row.distinct_lanes() == 1 ? Vec<T>(logs[0]) : load(logs.data());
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

template <typename T>
C10_NOINLINE void softmax_long_rows(const Block block, const T* x, T* powers, T* y) {
  sum_and_write<T>(
      block,
      [=](int64_t i) {
        const Vec<T> power = exp_lanes(load_input(x + i));
        store(powers + i, power);
        return power;
      },
      [=](const auto& row, Vec<T> total) {
        return std::pair(is_left_to_divide(row, total, x, y), Inverse<T>(total));
      },
      [=](int64_t i, const Inverse<T>& inverse) {
        store_result(y + i, inverse.times(load(powers + i)));
      });
}

template <typename T>
C10_NOINLINE void log_softmax_block(const Block block, const T* x, T* y) {
  block.for_each_row<T>([=](const auto& row) { shifted_softmax</*log=*/true>(row, x, y); });
}

template <typename T>
C10_NOINLINE void softmax_backward_block(const Block block, bool rows_are_long, const T* y,
                                         const T* g, T* grad) {
  const auto term = [=](int64_t i) { return load_input(y + i) * load_input(g + i); };
  const auto write = [=](int64_t i, Vec<T> dot) {
    store_result(grad + i, load(y + i) * (load(g + i) - dot));
  };
  if (rows_are_long) {
    const auto prepare = [](const auto& /*row*/, Vec<T> dot) { return std::pair(true, dot); };
    return sum_and_write<T>(block, term, prepare, write);
  }
  if (block.heads > 1) {
    return block.for_each_row<T>([=](const auto& row) {
      const Vec<T> dot = row.sum(term);
      row.for_each([&](int64_t i) { write(i, dot); });
    });
  }
  for (int64_t first = block.first_row; first < block.last_row; first += ShortRows<T>::kMost) {
    ShortRows<T>(block, first, term).write_all(write);
  }
}

template <typename T>
C10_NOINLINE void log_softmax_backward_block(const Block block, const T* y, const T* g, T* grad) {
  block.for_each_row<T>([=](const auto& row) {
    const Vec<T> total = row.sum([&](int64_t i) { return load(g + i); });
    // The maximum may overlook NaN, so each entry is tested too.
    const Vec<T> masked = (row.max(y) == Vec<T>(kMinusInfinity<T>));
    row.for_each([&](int64_t i) {
      const Vec<T> logs = load(y + i);
      const Vec<T> dead = masked & (logs == Vec<T>(kMinusInfinity<T>));
      store(grad + i, Vec<T>::blendv(load(g + i) - exp_lanes(logs) * total, Vec<T>(0), dead));
    });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const SoftmaxArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    const bool rows_are_long = has_long_rows<Math<T>>(args);
    for_each_block<Math<T>>(args, [&](const Block& block, auto& values, auto& powers, auto& out) {
      const Math<T>* x = values.to_read(block, static_cast<const T*>(args.values));
      out.write(block, static_cast<T*>(args.out), [&](Math<T>* y) {
        if (args.log) {
          log_softmax_block(block, x, y);
        } else if (rows_are_long) {
          softmax_long_rows(block, x, powers.scratch(block), y);
        } else {
          softmax_block(block, x, powers.scratch(block), y);
        }
      });
    });
  });
}

template <>
void run_cpu<kIsa>(const SoftmaxBackwardArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    const bool rows_are_long = has_long_rows<Math<T>>(args);
    for_each_block<Math<T>>(
        args, [&](const Block& block, auto& out, auto& grad_out, auto& grad_values) {
          const Math<T>* y = out.to_read(block, static_cast<const T*>(args.out));
          const Math<T>* g = grad_out.to_read(block, static_cast<const T*>(args.grad_out));
          grad_values.write(block, static_cast<T*>(args.grad_values), [&](Math<T>* grad) {
            args.log ? log_softmax_backward_block(block, y, g, grad)
                     : softmax_backward_block(block, rows_are_long, y, g, grad);
          });
        });
  });
}

}  // namespace sparseloom
