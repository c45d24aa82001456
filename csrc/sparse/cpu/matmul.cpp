#include "csrc/sparse/cpu/matmul.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// The product with one vector, whose rows are too short for tiles to pay.
template <typename T>
C10_NOINLINE void multiply_vector(const MatmulArgs args, const T* values, int64_t begin,
                                  int64_t end) {
  constexpr int64_t kEntriesAhead = 32;
  const PatternView& pattern = args.pattern;
  int64_t entry = pattern.crow[begin];
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(args.x) + pattern.column_base(row);
    const Math<T> y = args.dots != nullptr ? Math<T>(static_cast<const T*>(args.y)[row]) : 0;
    double total = 0;
    for (const int64_t last = pattern.crow[row + 1]; entry < last; ++entry) {
      int64_t place = entry;
      if (args.order.data != nullptr) {
        prefetch(values + args.order[std::min(entry + kEntriesAhead, pattern.nnz - 1)]);
        place = args.order[entry];
      }
      const Math<T> factor = x[pattern.col[entry]];
      total += Math<T>(values[place]) * factor;
      if (args.dots != nullptr) {
        static_cast<T*>(args.dots)[place] = static_cast<T>(y * factor);
      }
    }
    static_cast<T*>(args.out)[row] = static_cast<T>(static_cast<Math<T>>(total * args.scale));
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MatmulArgs& args) {
  TORCH_INTERNAL_ASSERT(!args.has_math_values);
  dispatch_floating(args.dtype, [&]<typename T>() {
    DenseRows<const T> values(args.values, args.heads, 1);
    if (args.order.data != nullptr && args.dots != nullptr) {
      // Each dot then replaces its value, for one visit at random instead of two.
      T* dots = static_cast<T*>(args.dots);
      parallel_for(args.pattern.nnz * args.heads, 1, [&](int64_t begin, int64_t end) {
        std::copy(values.data + begin, values.data + end, dots + begin);
      });
      values.data = dots;
    }
    if (args.heads == 1 && args.dim == 1) {
      return parallel_for_rows(
          args.pattern.crow, args.pattern.flat_rows(), 1,
          [&](int64_t begin, int64_t end) { multiply_vector(args, values.data, begin, end); });
    }
    for_each_head_group<T>(args.pattern, args.heads, args.dim,
                           [&](HeadGroup group) { multiply<T>(args, group, values); });
  });
}

}  // namespace sparseloom
