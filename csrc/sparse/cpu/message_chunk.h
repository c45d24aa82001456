// The messages of up to kChunkEntries entries of one row, a tile of features at a time.
//
// The walk's row has one end of each message, and its columns name the other. An operand that is
// absent reads as a row of zeros or ones, so that the inner loops need no branch for it.
#pragma once

#include "csrc/sparse/cpu/gather.h"
#include "csrc/sparse/cpu/lanes.h"
#include "csrc/sparse/messages_kernel.h"

#define SPARSELOOM_INLINED __attribute__((always_inline))

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// A tile, and the head of each of its vectors.
template <typename T, int count>
struct HeadTile : Tile<T, count> {
  std::array<int64_t, Tile<T, count>::kVectors> heads;
};

/// Calls `visit(tile)` for tiles that cover the width. One spans heads if they are whole vectors.
template <typename T, typename Visit>
C10_ALWAYS_INLINE void for_each_head_tile(int64_t heads, int64_t dim, const Visit& visit) {
  const int64_t run = dim % kLanes<T> == 0 ? heads * dim : dim;
  int64_t offset = 0, head = 0, head_end = dim;
  const auto take = [&]<int count>(HeadTile<T, count> tile) SPARSELOOM_INLINED {
    for (int64_t& own : tile.heads) {
      own = head;
      offset += count > 0 ? kLanes<T> : tile.lanes;
      if (offset == head_end) {
        ++head;
        head_end += dim;
      }
    }
    visit(tile);
  };
  for (int64_t end = run; offset < heads * dim; end += run) {
    if constexpr (kWidestTile >= 4) {
      while (end - offset >= 4 * kLanes<T>) {
        take(HeadTile<T, 4>{{offset, 0}});
      }
    }
    while (end - offset >= kLanes<T>) {
      take(HeadTile<T, 1>{{offset, 0}});
    }
    if (offset < end) {
      take(HeadTile<T, 0>{{offset, end - offset}});
    }
  }
}

template <typename T>
T* filled_row(void* out, int64_t row, int64_t width, T value) {
  return out == nullptr ? nullptr
                        : std::fill_n(static_cast<T*>(out) + row * width, width, value) - width;
}

/// One vector of one entry's message. `y` and `extreme` are read only if they are used.
template <typename T, int count>
struct MessagePart {
  Tile<T, count> tile;
  Vec<T> z;
  Vec<T> weight;
  Vec<T> slope;
  const T* y;
  const T* extreme;

  C10_ALWAYS_INLINE Vec<T> bent() const { return where_positive(z, z, z * slope); }
  C10_ALWAYS_INLINE Vec<T> value() const { return weight * bent(); }
  /// The derivative of the value by `z`.
  C10_ALWAYS_INLINE Vec<T> steepness() const { return where_positive(z, weight, weight * slope); }

  /// `y`; with `of_extremes`, 0 where the message is not its row's extreme.
  template <bool of_extremes>
  C10_ALWAYS_INLINE Vec<T> upstream() const {
    return of_extremes ? tile.read(y, 0) & (value() == tile.read(extreme, 0)) : tile.read(y, 0);
  }
};

template <typename T>
class MessageChunk {
 public:
  explicit MessageChunk(const MessageInputs& inputs)
      : inputs_(inputs),
        gathers_y_(inputs.is_transposed() && !inputs.is_y_shared),
        zeros_(inputs.width()),
        ones_(inputs.heads, 1),
        projected_(inputs.projection != nullptr ? kChunkEntries * inputs.width() : 0) {}

  int64_t size() const { return count_; }

  /// Where entry i's other end starts in its operand. Past the chunk, it is only for prefetching.
  int64_t other(int64_t i) const { return others_[i]; }

  /// The row of `y` that all of the chunk's entries have, if they have one.
  const T* common_y() const { return gathers_y_ ? nullptr : operands_.y; }

  /// Calls `body(first)` with this as each chunk of the entries of `row` from `begin` to `end`.
  template <typename Body>
  C10_ALWAYS_INLINE void for_each(int64_t row, int64_t begin, int64_t end, const Body& body) {
    for (; begin < end; begin += kChunkEntries) {
      start(row, begin, std::min(kChunkEntries, end - begin));
      body(begin);
    }
  }

  template <typename Body>
  C10_ALWAYS_INLINE void for_each(int64_t row, const Body& body) {
    for_each(row, inputs_.walk.crow[row], inputs_.walk.crow[row + 1], body);
  }

  /// Calls `visit(i, v, part)` for each vector `v` of the tile in each entry `i`.
  template <bool reads_y, bool of_extremes, int count, typename Visit>
  C10_ALWAYS_INLINE void sweep(const HeadTile<T, count> tile, const Visit& visit) const {
    with_constant(operands_.edges != nullptr, [&](auto has_edges) SPARSELOOM_INLINED {
      with_constant(reads_y && gathers_y_, [&](auto gathers_y) SPARSELOOM_INLINED {
        const Operands at = operands_.from(tile.offset);
        const Vec<T> slope(T(inputs_.slope));
        const int64_t weights_ahead = inputs_.is_transposed() ? 0 : 1024 / sizeof(T);
        for (int64_t i = 0, end = count_; i < end; ++i) {
          const int64_t later = others_[i + kPrefetchEntries];
          prefetch(at.other + (later & at.other_mask), tile.kElements);
          if (gathers_y) {
            prefetch(at.y + later, tile.kElements);
            prefetch(at.extremes + later, of_extremes ? tile.kElements : 0);
          }
          prefetch(at.weights + places_[i + kPrefetchEntries] + weights_ahead);
          const T* other = at.other + (others_[i] & at.other_mask);
          const T* edge = has_edges ? at.edges + edges_[i] : nullptr;
          const T* weights = at.weights + places_[i];
          const int64_t target = gathers_y ? others_[i] : 0;
#pragma GCC unroll 4
          for (int v = 0; v < tile.kVectors; ++v) {
            const Vec<T> ends = tile.read(at.own, v) + tile.read(other, v);
            visit(i, v,
                  MessagePart<T, count>{tile, has_edges ? ends + tile.read(edge, v) : ends,
                                        Vec<T>(weights[tile.heads[v]]), slope,
                                        at.y + target + v * kLanes<T>,
                                        at.extremes + target + v * kLanes<T>});
          }
        }
      });
    });
  }

  /// The sum of `upstream * bent` over a head of each entry, in a walk by rows. Four sums are
  /// finished together: those of four heads from `head` on, which go to `out[i * heads]`; or those
  /// of four entries, which go to `out[i]`, and need room for a whole chunk.
  template <bool of_extremes, bool of_four_heads>
  C10_NOINLINE void score(int64_t head, T* __restrict out) const {
    const int64_t dim = inputs_.dim;
    const int64_t stride = of_four_heads ? inputs_.heads : 1;
    with_constant(operands_.edges != nullptr, [&](auto has_edges) SPARSELOOM_INLINED {
      for_each_tile<T, 4>(dim, [&]<int n>(Tile<T, n> tile) SPARSELOOM_INLINED {
        const Operands first = operands_.from(head * dim + tile.offset);
        const Vec<T> slope(T(inputs_.slope));
        for (int64_t i = 0, end = count_; i < end; i += of_four_heads ? 1 : 4) {
          std::array<Vec<T>, 4> sums;
#pragma GCC unroll 4
          for (int j = 0; j < 4; ++j) {
            const int64_t entry = of_four_heads ? i : i + j;
            const int64_t heads_on = of_four_heads ? j : 0;
            const int64_t shift = heads_on * dim;
            prefetch(first.other + others_[entry + kPrefetchEntries] + shift, tile.kElements);
            const T* other = first.other + others_[entry] + shift;
            const T* edge =
                has_edges ? first.edges + edges_[std::min(entry, end - 1)] + shift : nullptr;
            const Vec<T> weight(of_extremes ? first.weights[places_[entry] + head + heads_on] : 1);
#pragma GCC unroll 4
            for (int v = 0; v < tile.kVectors; ++v) {
              const Vec<T> ends = tile.read(first.own + shift, v) + tile.read(other, v);
              const int64_t offset = shift + v * kLanes<T>;
              const MessagePart<T, n> part{tile,
                                           has_edges ? ends + tile.read(edge, v) : ends,
                                           weight,
                                           slope,
                                           first.y + offset,
                                           first.extremes + offset};
              const Vec<T> y = part.template upstream<of_extremes>();
              sums[j] = v == 0 ? y * part.bent() : at::vec::fmadd(y, part.bent(), sums[j]);
            }
          }
          prefetch_ahead(out + i * stride);
          keep_four(sum_lanes(sums), /*adds=*/tile.offset > 0, out + i * stride);
        }
      });
    });
  }

 private:
  /// Where a tile starts in each operand. Those that are gathered start at their first row.
  struct Operands {
    const T* own;
    const T* other;
    int64_t other_mask;  // for its offsets; 0 if it is one row of zeros
    const T* y;
    const T* extremes;
    const T* edges;
    const T* weights;

    C10_ALWAYS_INLINE Operands from(int64_t feature) const {
      return {own + feature, other + feature,    other_mask,
              y + feature,   extremes + feature, edges != nullptr ? edges + feature : nullptr,
              weights};
    }
  };

  template <typename Body>
  C10_ALWAYS_INLINE static void with_constant(bool flag, const Body& body) {
    flag ? body(std::true_type()) : body(std::false_type());
  }

  C10_NOINLINE void start(int64_t row, int64_t begin, int64_t count) {
    const MessageInputs& inputs = inputs_;
    const int64_t width = inputs.width();
    const bool is_transposed = inputs.is_transposed();
    const auto start_of = [&](const void* operand, bool is_by_row) {
      return operand == nullptr ? zeros_.data()
                                : static_cast<const T*>(operand) + (is_by_row ? row * width : 0);
    };
    const void* other = is_transposed ? inputs.targets : inputs.sources;
    operands_ = {.own = start_of(is_transposed ? inputs.sources : inputs.targets, true),
                 .other = start_of(other, false),
                 .other_mask = other != nullptr ? -1 : 0,
                 .y = start_of(inputs.y, !is_transposed && !inputs.is_y_shared),
                 .extremes = start_of(inputs.extremes, !is_transposed),
                 .edges = static_cast<const T*>(inputs.edges),
                 .weights = inputs.weights != nullptr ? static_cast<const T*>(inputs.weights)
                                                      : ones_.data()};
    count_ = count;

    const int64_t known = count + kPrefetchEntries + 3;
    read_indices(inputs.walk.col, begin, count + 3, inputs.walk.nnz, inputs.walk.column_base(row),
                 others_);
    if (is_transposed) {
      read_indices(inputs.order, begin, count + 3, inputs.walk.nnz, 0, places_);
    } else {
      for (int64_t i = 0, last = inputs.walk.nnz - 1; i < known; ++i) {
        places_[i] = std::min(begin + i, last);
      }
    }
    if (inputs.edges != nullptr) {
      find_edge_terms();
    }
    const int64_t weights_stride = inputs.weights != nullptr ? inputs.heads : 0;
    for (int64_t i = 0; i < known; ++i) {
      others_[i] *= width;
      places_[i] *= weights_stride;
    }
  }

  void find_edge_terms() {
    const int64_t edge_dim = inputs_.edge_dim;
    const auto offset_of = [&](int64_t i) { return inputs_.edge_row_of(places_[i]) * edge_dim; };
    const T* edges = operands_.edges;
    for (int64_t i = 0; i < count_; ++i) {
      prefetch(edges + offset_of(i + kPrefetchEntries), edge_dim);
      edges_[i] = offset_of(i);
      if (inputs_.projection != nullptr) {
        project(edges + std::exchange(edges_[i], i * inputs_.width()),
                projected_.data() + i * inputs_.width());
      }
    }
    operands_.edges = inputs_.projection != nullptr ? projected_.data() : edges;
  }

  C10_ALWAYS_INLINE void project(const T* edge, T* out) const {
    const int64_t width = inputs_.width();
    const int64_t edge_dim = inputs_.edge_dim;
    for_each_tile<T>(width, [&]<int n>(Tile<T, n> tile) SPARSELOOM_INLINED {
      auto sums = zero_vectors<T, tile.kVectors>();
      const T* factors = static_cast<const T*>(inputs_.projection) + tile.offset;
      for (int64_t d = 0; d < edge_dim; ++d, factors += width) {
        for (int v = 0; v < tile.kVectors; ++v) {
          sums[v] = at::vec::fmadd(Vec<T>(edge[d]), tile.read(factors, v), sums[v]);
        }
      }
      for (int v = 0; v < tile.kVectors; ++v) {
        tile.write(out + tile.offset, v, sums[v]);
      }
    });
  }

  static constexpr int64_t kRoom = kChunkEntries + 2 * kPrefetchEntries;

  const MessageInputs inputs_;
  const bool gathers_y_;
  const std::vector<T> zeros_;
  const std::vector<T> ones_;
  std::vector<T> projected_;
  Operands operands_{};
  int64_t count_ = 0;
  // Each entry's offset among the rows of the other end, the weights and the edge terms.
  int64_t others_[kRoom];
  int64_t places_[kRoom];
  int64_t edges_[kChunkEntries];
};

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
