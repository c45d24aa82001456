// Each thread takes whole rows; see column_sums.h.
#include "csrc/sparse/cpu/column_sums.h"
#include "csrc/sparse/cpu/message_chunk.h"
#include "csrc/sparse/scatter_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// One tile of four heads from `head` on, for the entries of a row.
template <typename T, int count>
C10_NOINLINE void scatter_four_heads(const MatmulScatterArgs args, int64_t row, int64_t head,
                                     const Tile<T, count> tile, T* sums) {
  const auto& [crow, col, batch, rows, columns, nnz] = args.pattern;
  const int64_t dim = args.dim;
  const int64_t width = args.heads * dim;
  const int64_t feature = head * dim + tile.offset;
  const int64_t base = args.pattern.column_base(row) * width + feature;
  const T* x = static_cast<const T*>(args.x);
  std::array<Vec<T>, 4> grads;
  for (int j = 0; j < 4; ++j) {
    grads[j] = tile.read(static_cast<const T*>(args.grad) + row * width + feature + j * dim, 0);
  }
  for (int64_t entry = crow[row], end = crow[row + 1]; entry < end; ++entry) {
    const int64_t own = base + col[entry] * width;
    const int64_t later = base + col[std::min(entry + kPrefetchEntries, nnz - 1)] * width;
    const T* weights = static_cast<const T*>(args.values) + entry * args.heads + head;
    T* dots = static_cast<T*>(args.grad_values) + entry * args.heads + head;
    prefetch_ahead(weights);
    prefetch_ahead(dots);
    std::array<Vec<T>, 4> products;
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      prefetch(x + later + j * dim);
      prefetch(sums + later + j * dim);
      products[j] = grads[j] * tile.read(x + own + j * dim, 0);
      T* sum = sums + own + j * dim;
      tile.write(sum, 0, at::vec::fmadd(Vec<T>(weights[j]), grads[j], tile.read(sum, 0)));
    }
    keep_four(sum_lanes(products), /*adds=*/tile.offset > 0, dots);
  }
}

template <typename T>
void scatter_products(const MatmulScatterArgs& args) {
  const auto on_rows = [&](int64_t begin, int64_t end, T* sums) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t head = 0; head < args.heads; head += 4) {
        for_each_tile<T, 1>(args.dim,
                            [&](auto tile) { scatter_four_heads(args, row, head, tile, sums); });
      }
    }
  };
  sum_into_columns(args.pattern, args.heads * args.dim, static_cast<T*>(args.grad_x), on_rows);
}

template <typename T, int count>
C10_NOINLINE void scatter_tile(const MessageChunk<T>& chunk, const HeadTile<T, count> tile,
                               T* values, T* gradients, T* sums) {
  auto value_sums = zero_vectors<T, tile.kVectors>();
  auto gradient_sums = zero_vectors<T, tile.kVectors>();
  std::array<Vec<T>, tile.kVectors> y;
  for (int v = 0; v < tile.kVectors; ++v) {
    y[v] = tile.read(chunk.common_y() + tile.offset, v);
  }
  sums += tile.offset;
  chunk.template sweep<false, false>(
      tile, [&](int64_t i, int v, const auto& part) SPARSELOOM_INLINED {
        prefetch(sums + chunk.other(i + kPrefetchEntries) + v * kLanes<T>);
        const Vec<T> steepness = part.steepness();
        value_sums[v] = at::vec::fmadd(steepness, part.z, value_sums[v]);
        gradient_sums[v] += steepness;
        T* sum = sums + chunk.other(i);
        tile.write(sum, v, at::vec::fmadd(steepness, y[v], tile.read(sum, v)));
      });
#pragma GCC unroll 4
  for (int v = 0; v < tile.kVectors; ++v) {
    if (values != nullptr) {
      tile.add(values + tile.offset, v, value_sums[v]);
    }
    if (gradients != nullptr) {
      tile.add(gradients + tile.offset, v, gradient_sums[v] * y[v]);
    }
  }
}

template <typename T>
void scatter_messages(const MessageScatterArgs& args) {
  const MessageInputs& inputs = args.rows.inputs;
  const auto on_rows = [&](int64_t begin, int64_t end, T* sums) {
    MessageChunk<T> chunk(inputs);
    for (int64_t row = begin; row < end; ++row) {
      T* values = filled_row<T>(args.rows.values, row, inputs.width(), 0);
      T* gradients = filled_row<T>(args.rows.gradients, row, inputs.width(), 0);
      chunk.for_each(row, [&](int64_t /*first*/) {
        for_each_head_tile<T>(inputs.heads, inputs.dim, [&](const auto& tile) {
          scatter_tile(chunk, tile, values, gradients, sums);
        });
      });
    }
  };
  sum_into_columns(inputs.walk, inputs.width(), static_cast<T*>(args.grad_sources), on_rows);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MatmulScatterArgs& args) {
  dispatch_math(args.dtype, [&]<typename T>() { scatter_products<T>(args); });
}

template <>
void run_cpu<kIsa>(const MessageScatterArgs& args) {
  dispatch_math(args.rows.inputs.dtype, [&]<typename T>() { scatter_messages<T>(args); });
}

}  // namespace sparseloom
