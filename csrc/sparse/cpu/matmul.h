// Each thread takes whole rows of the result; see gather.h for the work within a row.
#pragma once

#include "csrc/sparse/cpu/gather.h"
#include "csrc/sparse/matmul_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Takes a chunk's heads four at a time, if they are narrow. Returns the first that is left.
template <typename T, typename Value>
C10_ALWAYS_INLINE int64_t multiply_in_fours(const Chunk& chunk, const Places& places,
                                            const DenseRows<const Value>& values,
                                            const DenseRows<const T>& x, const T* y,
                                            const DenseRows<T>& dots, Math<T>* total) {
  int64_t head = x.heads.first;
  const auto take_all = [&](const auto tile) {
    for (; head + 4 <= x.heads.end; head += 4) {
      const auto weights = [&places, first = values.at(0, head), stride = values.width](int64_t i) {
        return first + places[i] * stride;
      };
      const int64_t offset = (head - x.heads.first) * x.dim;
      if (y == nullptr) {
        chunk.accumulate_four<false>(x.head(head), tile, weights, total + offset, y, nullptr);
        continue;
      }
      chunk.accumulate_four<true>(
          x.head(head), tile, weights, total + offset, y + offset,
          [&places, first = dots.at(0, head), stride = dots.width](int64_t i, Four<Math<T>> four) {
            T* out = first + places[i] * stride;
            for (int j = 0; j < 4; ++j) {
              out[j] = static_cast<T>(four[j]);
            }
          });
    }
  };
  if (x.dim < kLanes<T>) {
    take_all(Tile<T, 0>{0, x.dim});
  } else if (x.dim == kLanes<T>) {
    take_all(Tile<T, 1>{});
  } else if constexpr (kWidestTile >= 2) {
    if (x.dim == 2 * kLanes<T>) {
      take_all(Tile<T, 2>{});
    }
  }
  return head;
}

/// The product for one group of heads, with `values` in the place of `args.values`.
template <typename T, typename Value>
void multiply(const MatmulArgs& args, HeadGroup group, const DenseRows<const Value>& values) {
  const PatternView& pattern = args.pattern;
  const Gathered<T> x({args.x, args.heads, args.dim}, pattern.flat_columns(), group);
  const DenseRows<const T> y(args.y, args.heads, args.dim);
  const DenseRows<T> dots(args.dots, args.heads, 1);
  const DenseRows<T> out(args.out, args.heads, args.dim);

  parallel_for_rows(pattern.crow, pattern.flat_rows(), x.width, [&](int64_t begin, int64_t end) {
    std::vector<Math<T>> total(x.width);
    for (int64_t row = begin; row < end; ++row) {
      out.prefetch_after(row, group);
      if (args.dots != nullptr) {
        y.prefetch_after(row, group);
      }
      for_each_chunk(pattern, row, [&](const Chunk& chunk) {
        const Places places(chunk, args.order, pattern.nnz);
        const T* own = args.dots != nullptr ? y.at(row, group.first) : nullptr;
        for (int64_t head = multiply_in_fours<T>(chunk, places, values, x, own, dots, total.data());
             head < group.end; ++head) {
          Math<T> per_entry[kChunkEntries];
          places.for_each(values, head, [&](int64_t i, Value value) { per_entry[i] = value; });
          chunk.accumulate(x.head(head), per_entry, total.data() + (head - group.first) * x.dim);
          if (args.dots != nullptr) {
            chunk.dots<Pass::Again>(x.head(head), y.at(row, head), per_entry);
            places.for_each(dots, head,
                            [&](int64_t i, T& dot) { dot = static_cast<T>(per_entry[i]); });
          }
        }
      });
      flush(total.data(), x.width, Math<T>(args.scale), out.at(row, group.first));
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
