// Each thread takes whole rows; see message_chunk.h for the work within a row.
#include "csrc/sparse/cpu/exp.h"
#include "csrc/sparse/cpu/message_chunk.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Calls `body(chunk, row)` for each row of the walk.
template <typename T, typename Body>
void for_each_row_of_walk(const MessageInputs& inputs, const Body& body) {
  parallel_for_rows(inputs.walk.crow, inputs.walk.flat_rows(), inputs.width(),
                    [&](int64_t begin, int64_t end) {
                      MessageChunk<T> chunk(inputs);
                      for (int64_t row = begin; row < end; ++row) {
                        body(chunk, row);
                      }
                    });
}

/// Calls `body.operator()<T, of_extremes>()`.
template <typename Body>
void dispatch_messages(const MessageInputs& inputs, const Body& body) {
  dispatch_math(inputs.dtype, [&]<typename T>() {
    inputs.extremes != nullptr ? body.template operator()<T, true>()
                               : body.template operator()<T, false>();
  });
}

/// Without `reads_y`, the gradients are multiplied by the chunk's common `y` only once.
template <typename T, bool of_values, bool of_gradients, bool reads_y, bool of_extremes, int count>
C10_NOINLINE void add_tile(const MessageChunk<T>& chunk, const HeadTile<T, count> tile, T* values,
                           T* gradients) {
  auto value_sums = zero_vectors<T, tile.kVectors>();
  auto gradient_sums = zero_vectors<T, tile.kVectors>();
  chunk.template sweep<reads_y, of_extremes>(tile, [&](int64_t /*i*/, int v,
                                                       const auto& part) SPARSELOOM_INLINED {
    const Vec<T> steepness = part.steepness();
    if (of_values) {
      value_sums[v] = at::vec::fmadd(steepness, part.z, value_sums[v]);
    }
    gradient_sums[v] =
        reads_y ? at::vec::fmadd(steepness, part.template upstream<of_extremes>(), gradient_sums[v])
                : gradient_sums[v] + steepness;
  });
#pragma GCC unroll 4
  for (int v = 0; v < tile.kVectors; ++v) {
    if (of_values) {
      tile.add(values + tile.offset, v, value_sums[v]);
    }
    if (of_gradients) {
      tile.add(gradients + tile.offset, v,
               reads_y ? gradient_sums[v]
                       : gradient_sums[v] * tile.read(chunk.common_y() + tile.offset, v));
    }
  }
}

template <typename T, bool of_values, bool of_gradients, bool of_extremes>
void sum_over_rows(const MessageSumsArgs& args) {
  const MessageInputs& inputs = args.inputs;
  for_each_row_of_walk<T>(inputs, [&](MessageChunk<T>& chunk, int64_t row) {
    T* values = filled_row<T>(args.values, row, inputs.width(), 0);
    T* gradients = filled_row<T>(args.gradients, row, inputs.width(), 0);
    chunk.for_each(row, [&](int64_t /*first*/) {
      for_each_head_tile<T>(inputs.heads, inputs.dim, [&](const auto& tile) {
        if (of_gradients && (of_extremes || chunk.common_y() == nullptr)) {
          add_tile<T, of_values, of_gradients, of_gradients, of_extremes>(chunk, tile, values,
                                                                          gradients);
        } else {
          add_tile<T, of_values, of_gradients, false, false>(chunk, tile, values, gradients);
        }
      });
    });
  });
}

template <typename T, int count>
C10_NOINLINE void raise_tile(const MessageChunk<T>& chunk, const HeadTile<T, count> tile, T sign,
                             T* largest, T* ties) {
  std::array<Vec<T>, tile.kVectors> bests, counts;
  for (int v = 0; v < tile.kVectors; ++v) {
    bests[v] = tile.read(largest + tile.offset, v);
    counts[v] = tile.read(ties + tile.offset, v);
  }
  chunk.template sweep<false, false>(
      tile, [&](int64_t /*i*/, int v, const auto& part) SPARSELOOM_INLINED {
        const Vec<T> value = part.value() * Vec<T>(sign);
        counts[v] = (counts[v] & (value <= bests[v])) + (Vec<T>(1) & (value >= bests[v]));
        bests[v] = at::vec::maximum(bests[v], value);
      });
  for (int v = 0; v < tile.kVectors; ++v) {
    tile.write(largest + tile.offset, v, bests[v]);
    tile.write(ties + tile.offset, v, counts[v]);
  }
}

/// A minimum is the maximum of the negated messages.
template <typename T>
void find_extremes(const MessageExtremesArgs& args) {
  const MessageInputs& inputs = args.inputs;
  const T sign = args.is_minimum ? -1 : 1;
  for_each_row_of_walk<T>(inputs, [&](MessageChunk<T>& chunk, int64_t row) {
    const bool is_empty = inputs.walk.crow[row] == inputs.walk.crow[row + 1];
    T* largest = filled_row<T>(args.out, row, inputs.width(), is_empty ? 0 : kMinusInfinity<T>);
    T* ties = filled_row<T>(args.ties, row, inputs.width(), 0);
    chunk.for_each(row, [&](int64_t /*first*/) {
      for_each_head_tile<T>(inputs.heads, inputs.dim, [&](const auto& tile) {
        raise_tile(chunk, tile, sign, largest, ties);
      });
    });
    if (args.is_minimum && !is_empty) {
      std::transform(largest, largest + inputs.width(), largest, std::negate());
    }
  });
}

template <typename T, bool of_extremes>
void score_messages(const MessageScoresArgs& args) {
  const int64_t heads = args.inputs.heads;
  for_each_row_of_walk<T>(args.inputs, [&](MessageChunk<T>& chunk, int64_t row) {
    chunk.for_each(row, [&](int64_t first) {
      T* out = static_cast<T*>(args.out) + first * heads;
      int64_t head = 0;
      for (; head + 4 <= heads; head += 4) {
        chunk.template score<of_extremes, true>(head, out + head);
      }
      for (T scores[kChunkEntries]; head < heads; ++head) {
        chunk.template score<of_extremes, false>(head, scores);
        for (int64_t i = 0, count = chunk.size(); i < count; ++i) {
          out[i * heads + head] = scores[i];
        }
      }
    });
  });
}

/// `first` counts from the first entry of the call.
template <typename T, bool of_extremes, int count>
C10_NOINLINE void write_tile(const MessageChunk<T>& chunk, const HeadTile<T, count> tile,
                             const EdgeGradientsArgs& args, int64_t first) {
  T* const out = static_cast<T*>(args.out) + tile.offset;
  chunk.template sweep<false, of_extremes>(
      tile, [=, rows = args.out_rows, width = args.inputs.width()](
                int64_t i, int v, const auto& part) SPARSELOOM_INLINED {
        tile.write(out + (rows.data != nullptr ? rows[first + i] : first + i) * width, v,
                   part.steepness() * part.template upstream<of_extremes>());
      });
}

/// Threads take equal ranges of the entries here, since nothing is summed.
template <typename T, bool of_extremes>
void write_edge_gradients(const EdgeGradientsArgs& args) {
  const MessageInputs& inputs = args.inputs;
  parallel_for(args.count, inputs.width(), [&](int64_t begin, int64_t end) {
    MessageChunk<T> chunk(inputs);
    int64_t entry = args.first + begin;
    for (int64_t row = row_of(inputs.walk.crow, inputs.walk.flat_rows(), entry);
         entry < args.first + end; ++row) {
      const int64_t stop = std::min(inputs.walk.crow[row + 1], args.first + end);
      chunk.for_each(row, std::exchange(entry, stop), stop, [&](int64_t first) {
        for_each_head_tile<T>(inputs.heads, inputs.dim, [&](const auto& tile) {
          write_tile<T, of_extremes>(chunk, tile, args, first - args.first);
        });
      });
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MessageSumsArgs& args) {
  dispatch_messages(args.inputs, [&]<typename T, bool of_extremes>() {
    if (args.gradients == nullptr) {
      sum_over_rows<T, true, false, false>(args);
    } else if (args.values == nullptr) {
      sum_over_rows<T, false, true, of_extremes>(args);
    } else {
      sum_over_rows<T, true, true, of_extremes>(args);
    }
  });
}

template <>
void run_cpu<kIsa>(const MessageExtremesArgs& args) {
  dispatch_math(args.inputs.dtype, [&]<typename T>() { find_extremes<T>(args); });
}

template <>
void run_cpu<kIsa>(const MessageScoresArgs& args) {
  dispatch_messages(args.inputs,
                    [&]<typename T, bool of_extremes>() { score_messages<T, of_extremes>(args); });
}

template <>
void run_cpu<kIsa>(const EdgeGradientsArgs& args) {
  dispatch_messages(args.inputs, [&]<typename T, bool of_extremes>() {
    write_edge_gradients<T, of_extremes>(args);
  });
}

}  // namespace sparseloom
