// The softmax of long rows, its logarithm, and the gradients of both.
#include "csrc/sparse/cpu/softmax.h"

#include "csrc/sparse/softmax_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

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
