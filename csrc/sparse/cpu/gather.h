// The two inner loops of matmul, sampled matmul and attention: dot products with, and weighted
// sums of, the dense rows that a row's columns name.
//
// A row is taken in chunks, whose dense rows stay in cache between the passes over them. A pass
// keeps a tile of up to eight vectors in registers, and the first prefetches it for later entries.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "csrc/sparse/cpu/head_groups.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

constexpr int64_t kChunkEntries = 64;
constexpr int64_t kPrefetchEntries = 16;
/// The rows of a larger operand mostly come from memory.
constexpr int64_t kLargestCachedOperand = 8 << 20;

/// Without AVX a Vec is an array. Tiles of several would spill, and take minutes to compile.
#if defined(CPU_CAPABILITY_DEFAULT) && defined(__x86_64__)
constexpr int kWidestTile = 1;
#else
constexpr int kWidestTile = 8;
#endif

/// `count` whole vectors at `offset`; or, for a count of 0, the `lanes` elements that are left.
template <typename T, int count>
struct Tile {
  static constexpr int kVectors = std::max(count, 1);
  static constexpr int64_t kElements = kVectors * kLanes<T>;

  int64_t offset;
  int64_t lanes;

  template <typename Source>
  C10_ALWAYS_INLINE Vec<T> read(const Source* start, int vector) const {
    return count > 0 ? sparseloom::load(start + vector * kLanes<T>) : load_first(start, lanes);
  }

  C10_ALWAYS_INLINE void write(Math<T>* start, int vector, Vec<T> values) const {
    values.store(start + vector * kLanes<T>, count > 0 ? kLanes<T> : lanes);
  }

  C10_ALWAYS_INLINE void add(Math<T>* start, int vector, Vec<T> values) const {
    write(start, vector, read(start, vector) + values);
  }
};

template <typename T, int count = 8, typename Body>
C10_ALWAYS_INLINE void for_each_tile(int64_t dim, const Body& body, int64_t offset = 0) {
  if constexpr (count > kWidestTile) {
    for_each_tile<T, kWidestTile>(dim, body, offset);
  } else if constexpr (count > 0) {
    for (; dim - offset >= count * kLanes<T>; offset += count * kLanes<T>) {
      body(Tile<T, count>{offset, 0});
    }
    for_each_tile<T, count / 2>(dim, body, offset);
  } else if (offset < dim) {
    body(Tile<T, 0>{offset, dim - offset});
  }
}

/// Copies `offset` plus each of `count` indices from `first` on, and of the kPrefetchEntries or so
/// that follow. Past the `total` that there are, the last one repeats.
C10_ALWAYS_INLINE void read_indices(Indices indices, int64_t first, int64_t count, int64_t total,
                                    int64_t offset, int64_t* __restrict out) {
  constexpr int64_t kBlock = 16;
  const int64_t size = ceil_div(count + kPrefetchEntries, kBlock) * kBlock;
  const auto copy = [&](const auto* source) {
    for (int64_t block = 0; block < size; block += kBlock) {
      prefetch_ahead(source + block);
      prefetch_ahead(source + block + kBlock / 2);
#pragma GCC unroll 1  // Or it is unrolled instead of vectorised.
      for (int64_t i = 0; i < kBlock; ++i) {
        out[block + i] = offset + source[block + i];
      }
    }
  };
  if (C10_UNLIKELY(first + size > total)) {
    for (int64_t i = 0; i < size; ++i) {
      out[i] = offset + indices[std::min(first + i, total - 1)];
    }
  } else if (indices.is_64_bit) {
    copy(static_cast<const int64_t*>(indices.data) + first);
  } else {
    copy(static_cast<const int32_t*>(indices.data) + first);
  }
}

/// Unlike `fill`, this leaves them in registers.
template <typename T, size_t count>
C10_ALWAYS_INLINE std::array<Vec<T>, count> zero_vectors() {
  return []<size_t... i>(std::index_sequence<i...>) __attribute__((always_inline)) {
    return std::array<Vec<T>, count>{(void(i), Vec<T>(0))...};
  }(std::make_index_sequence<count>());
}

template <typename Sums>
C10_ALWAYS_INLINE void keep_four(Sums sums, bool adds, void* out) {
  if (adds) {
    Sums earlier;
    std::memcpy(&earlier, out, sizeof(earlier));
    sums += earlier;
  }
  std::memcpy(out, &sums, sizeof(sums));
}

/// Whether a pass is the first to read a chunk's dense rows, and so prefetches later entries'.
enum class Pass { First, Again };

/// Consecutive entries of one row.
class Chunk {
 public:
  Chunk(const PatternView& pattern, int64_t row, int64_t first, int64_t count)
      : begin(first), count(count), columns_(pattern.columns) {
    read_indices(pattern.col, first, count, pattern.nnz, pattern.column_base(row), rows_);
  }

  /// `out[i] = query . (the slice of entry i)`. `out` has room for a whole chunk.
  template <Pass pass = Pass::First, typename T>
  C10_NOINLINE void dots(const HeadSlice<const T>& slice, const T* query,
                         Math<T>* __restrict out) const {
    if (slice.dim == 0) {
      std::fill_n(out, count, 0);
    }
    for_each_tile<T>(slice.dim, [&]<int n>(Tile<T, n> tile) __attribute__((always_inline)) {
      constexpr int kVectors = tile.kVectors;
      const Reader<T> rows(*this, slice, tile.offset);
      Vec<T> held[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        held[v] = tile.read(query + tile.offset, v);
      }
      for (int64_t i = 0, end = count; i < end; i += 4) {
        if (pass == Pass::First) {
          rows.prefetch_four(i, tile.kElements);
        }
        std::array<Vec<T>, 4> products;
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          const T* row = rows[i + j];
          products[j] = held[0] * tile.read(row, 0);
          for (int v = 1; v < kVectors; ++v) {
            products[j] = at::vec::fmadd(held[v], tile.read(row, v), products[j]);
          }
        }
        keep_four(sum_lanes(products), /*adds=*/tile.offset > 0, out + i);
      }
    });
  }

  /// `total += sum of weights[i] * (the slice of entry i)`.
  template <Pass pass = Pass::First, typename T>
  C10_NOINLINE void accumulate(const HeadSlice<const T>& slice, const Math<T>* weights,
                               Math<T>* total) const {
    for_each_tile<T>(slice.dim, [&]<int n>(Tile<T, n> tile) __attribute__((always_inline)) {
      constexpr int kVectors = tile.kVectors;
      const Reader<T> rows(*this, slice, tile.offset);
      Vec<T> sums[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = Vec<T>(0);
      }
      const auto add = [&](int64_t i) __attribute__((always_inline)) {
        const T* row = rows[i];
        const Vec<T> weight(weights[i]);
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = at::vec::fmadd(weight, tile.read(row, v), sums[v]);
        }
      };
      for (int64_t i = 0, end = count; i < end; i += 4) {
        if (pass == Pass::First) {
          rows.prefetch_four(i, tile.kElements);
        }
        if (i + 4 > end) {
          for (; i < end; ++i) {
            add(i);
          }
          break;
        }
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          add(i + j);
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        tile.add(total + tile.offset, v, sums[v]);
      }
    });
  }

  /// `accumulate` for four neighbouring heads that are one `tile` each, and perhaps their `dots`
  /// with `query`. Such narrow heads would otherwise spend most of their time on finding entries.
  /// `weights(i)` points to entry i's four weights, and `keep_dots(i, dots)` takes its dots.
  template <bool with_dots, typename T, int n, typename Weights, typename KeepDots>
  C10_NOINLINE void accumulate_four(const HeadSlice<const T>& slice, const Tile<T, n> tile,
                                    const Weights weights, Math<T>* total, const T* query,
                                    const KeepDots keep_dots) const {
    constexpr int kVectors = tile.kVectors;
    const int64_t dim = n > 0 ? tile.kElements : tile.lanes;
    const Reader<T> rows(*this, slice, 0);
    auto sums = zero_vectors<T, 4 * kVectors>();
    for (int64_t i = 0, end = count; i < end; ++i) {
      prefetch(rows[i + kPrefetchEntries], 4 * tile.kElements);
      prefetch(weights(i + kPrefetchEntries));
      const T* row = rows[i];
      const auto* own = weights(i);
      std::array<Vec<T>, 4> products;
#pragma GCC unroll 4
      for (int head = 0; head < 4; ++head) {
        const Vec<T> weight(static_cast<Math<T>>(own[head]));
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          const Vec<T> x = tile.read(row + head * dim, v);
          sums[head * kVectors + v] = at::vec::fmadd(weight, x, sums[head * kVectors + v]);
          if constexpr (with_dots) {
            const Vec<T> y = tile.read(query + head * dim, v);
            products[head] = v == 0 ? x * y : at::vec::fmadd(x, y, products[head]);
          }
        }
      }
      if constexpr (with_dots) {
        keep_dots(i, sum_lanes(products));
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 4 * kVectors; ++i) {
      tile.add(total + i / kVectors * dim, i % kVectors, sums[i]);
    }
  }

  /// `out[i] = (the one element in the slice of entry i)`. `out` has room for a whole chunk.
  template <typename T>
  C10_ALWAYS_INLINE void copy(const HeadSlice<const T>& slice, T* __restrict out) const {
    const Reader<T> rows(*this, slice, 0);
    for (int64_t i = 0, end = count; i < end; i += 4) {
      rows.prefetch_four(i, 1);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        out[i + j] = *rows[i + j];
      }
    }
  }

  const int64_t begin;
  const int64_t count;

 private:
  /// Finds each entry's part of a slice, from `offset` on.
  template <typename T>
  class Reader {
   public:
    Reader(const Chunk& chunk, const HeadSlice<const T>& slice, int64_t offset)
        : rows_(chunk.rows_),
          start_(reinterpret_cast<const char*>(slice.data + offset)),
          stride_(slice.row_stride * sizeof(T)),
          is_cached_(chunk.columns_ * stride_ <= kLargestCachedOperand) {}

    C10_ALWAYS_INLINE const T* operator[](int64_t entry) const {
      const char* start = start_ + rows_[entry] * stride_;
      asm("" : "+r"(start));  // Or GCC keeps each vector's offset in a register, and spills.
      return reinterpret_cast<const T*>(start);
    }

    /// For four entries well after `entry`, unless they are a run, which the processor follows.
    C10_ALWAYS_INLINE void prefetch_four(int64_t entry, int64_t elements) const {
      const int64_t first = entry + kPrefetchEntries;
      if (rows_[first + 3] - rows_[first] != 3) {
        is_cached_ ? request<Into::L1>(first, elements) : request<Into::L2>(first, elements);
      }
    }

   private:
    template <Into cache>
    C10_ALWAYS_INLINE void request(int64_t first, int64_t elements) const {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        prefetch<cache>((*this)[first + j], elements);
      }
    }

    const int64_t* rows_;
    const char* start_;
    int64_t stride_;
    bool is_cached_;
  };

  int64_t columns_;
  alignas(kCacheLine) int64_t rows_[kChunkEntries + kPrefetchEntries];
};

/// Where a chunk's entries are in `[nnz, heads, 1]` arrays, which may be in another `order`.
class Places {
 public:
  Places(const Chunk& chunk, Indices order, int64_t nnz)
      : begin_(chunk.begin), count_(chunk.count), in_place_(order.data == nullptr) {
    if (!in_place_) {
      read_indices(order, begin_, count_, nnz, 0, entries_);
    }
  }

  /// Entry i's place. One past the chunk is only for prefetching.
  C10_ALWAYS_INLINE int64_t operator[](int64_t i) const {
    return in_place_ ? begin_ + i : entries_[i];
  }

  /// Calls `use(i, element)` for each entry, and prefetches the elements of later ones.
  template <typename T, typename Use>
  C10_ALWAYS_INLINE void for_each(const DenseRows<T>& array, int64_t head, const Use& use) const {
    const int64_t count = count_;
    const int64_t heads = array.width;
    T* elements = array.at(0, head);
    if (in_place_) {
      elements += begin_ * heads;
      for (int64_t i = 0; i < count * heads; i += kCacheLine / sizeof(T)) {
        prefetch_ahead(elements + i);
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        use(i, elements[i * heads]);
      }
    } else {
#pragma GCC unroll 2
      for (int64_t i = 0; i < count; ++i) {
        __builtin_prefetch(elements + entries_[i + kPrefetchEntries] * heads);
        use(i, elements[entries_[i] * heads]);
      }
    }
  }

 private:
  int64_t begin_;
  int64_t count_;
  bool in_place_;
  alignas(kCacheLine) int64_t entries_[kChunkEntries + kPrefetchEntries];
};

template <typename Body>
C10_ALWAYS_INLINE void for_each_chunk(const PatternView& pattern, int64_t row, const Body& body) {
  const int64_t end = pattern.crow[row + 1];
  for (int64_t begin = pattern.crow[row]; begin < end; begin += kChunkEntries) {
    body(Chunk(pattern, row, begin, std::min(kChunkEntries, end - begin)));
  }
}

/// Writes `factor * total`, and clears `total` for the next row.
template <typename T>
C10_ALWAYS_INLINE void flush(Math<T>* __restrict total, int64_t count, Math<T> factor,
                             T* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<T>(std::exchange(total[i], 0) * factor);
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
