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

/// One head, in a math type. Rows of a few entries would spend most of their time on chunks.
template <typename T>
C10_NOINLINE void multiply_short_rows(const MatmulArgs args, int64_t begin, int64_t end) {
  const auto& [crow, col, batch, rows, columns, nnz] = args.pattern;
  const T* values = static_cast<const T*>(args.values);
  const Vec<T> scale(T(args.scale));
  for (int64_t row = begin; row < end; ++row) {
    for_each_tile<T>(args.dim, [&]<int n>(Tile<T, n> tile) __attribute__((always_inline)) {
      const T* x =
          static_cast<const T*>(args.x) + args.pattern.column_base(row) * args.dim + tile.offset;
      T* out = static_cast<T*>(args.out) + row * args.dim + tile.offset;
      int64_t entry = crow[row];
      const int64_t last = crow[row + 1];
      auto totals = zero_vectors<T, tile.kVectors>();
      do {  // In parts, as chunks are added, which keeps the rounding error small.
        auto sums = zero_vectors<T, tile.kVectors>();
        for (const int64_t stop = std::min(last, entry + kChunkEntries); entry < stop; ++entry) {
          prefetch(x + col[std::min(entry + kPrefetchEntries, nnz - 1)] * args.dim, tile.kElements);
          const T* source = x + col[entry] * args.dim;
          const Vec<T> weight(values[args.order.data != nullptr ? args.order[entry] : entry]);
          for (int v = 0; v < tile.kVectors; ++v) {
            sums[v] = at::vec::fmadd(weight, tile.read(source, v), sums[v]);
          }
        }
        for (int v = 0; v < tile.kVectors; ++v) {
          totals[v] += sums[v];
        }
      } while (entry < last);
      for (int v = 0; v < tile.kVectors; ++v) {
        prefetch_ahead(out + v * kLanes<T>);
        tile.write(out, v, totals[v] * scale);
      }
    });
  }
}

template <typename T>
bool has_short_rows(const MatmulArgs& args) {
  const int64_t operand_bytes = args.pattern.flat_columns() * args.dim * sizeof(T);
  return args.heads == 1 && args.dots == nullptr && operand_bytes <= kLargestCachedOperand &&
         args.pattern.nnz / 8 < args.pattern.flat_rows();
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
    if constexpr (std::is_same_v<T, Math<T>>) {
      if (has_short_rows<T>(args)) {
        return parallel_for_rows(
            args.pattern.crow, args.pattern.flat_rows(), args.dim,
            [&](int64_t begin, int64_t end) { multiply_short_rows<T>(args, begin, end); });
      }
    }
    for_each_head_group<T>(args.pattern, args.heads, args.dim,
                           [&](HeadGroup group) { multiply<T>(args, group, values); });
  });
}

}  // namespace sparseloom
