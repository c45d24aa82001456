// The two inner loops of matmul, sampled matmul and attention: dot products with, and weighted
// sums of, the dense rows that a row's columns name.
//
// A row is taken in chunks, whose dense rows stay in cache between the passes over them. A pass
// keeps a tile of up to eight vectors in registers, and prefetches that tile for later entries.
#pragma once

#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/sparse/pattern_kernel.h>

#include <utility>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {

constexpr int64_t kChunkEntries = 32;
constexpr int64_t kPrefetchEntries = 16;

/// One head's part of every row of a dense operand.
template <typename T>
struct HeadSlice {
  const T* data;
  int64_t row_stride;
  int64_t dim;
};

/// A dense `[rows, heads, dim]` operand.
template <typename T>
struct DenseRows {
  DenseRows(const void* data, int64_t heads, int64_t dim)
      : data(static_cast<const T*>(data)), width(heads * dim), dim(dim) {}

  HeadSlice<T> head(int64_t index) const { return {data + index * dim, width, dim}; }
  const T* at(int64_t row, int64_t head) const { return data + row * width + head * dim; }

  const T* data;
  int64_t width;
  int64_t dim;
};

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
};

template <typename T, int count = 8, typename Body>
C10_ALWAYS_INLINE void for_each_tile(int64_t dim, const Body& body, int64_t offset = 0) {
  if constexpr (count > 0) {
    for (; dim - offset >= count * kLanes<T>; offset += count * kLanes<T>) {
      body(Tile<T, count>{offset, 0});
    }
    for_each_tile<T, count / 2>(dim, body, offset);
  } else if (offset < dim) {
    body(Tile<T, 0>{offset, dim - offset});
  }
}

/// Consecutive entries of one row.
class Chunk {
 public:
  Chunk(const PatternView& pattern, int64_t row, int64_t first)
      : begin(first), count(std::min(kChunkEntries, pattern.crow[row + 1] - first)) {
    const int64_t base = pattern.column_base(row);
    const int64_t wanted = count + kPrefetchEntries;
    const int64_t known = std::min(wanted, pattern.nnz - begin);
    const Indices col = pattern.col;
    for (int64_t i = 0; i < known; ++i) {
      rows_[i] = base + col[first + i];
    }
    std::fill(rows_ + known, rows_ + wanted, base);
  }

  /// `out[i] = query . (the slice of entry i)`.
  template <typename T>
  C10_NOINLINE void dots(const HeadSlice<T> slice, const T* query, Math<T>* __restrict out) const {
    if (slice.dim == 0) {
      std::fill_n(out, count, 0);
    }
    for_each_tile<T>(slice.dim, [=, this]<int n>(Tile<T, n> tile) __attribute__((always_inline)) {
      constexpr int kVectors = tile.kVectors;
      Vec<T> held[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        held[v] = tile.read(query + tile.offset, v);
      }
      for (int64_t i = 0; i < count; ++i) {
        prefetch(tile_of(i + kPrefetchEntries, slice, tile.offset), tile.kElements);
        const T* row = tile_of(i, slice, tile.offset);
        Vec<T> sum = held[0] * tile.read(row, 0);
        for (int v = 1; v < kVectors; ++v) {
          sum = at::vec::fmadd(held[v], tile.read(row, v), sum);
        }
        out[i] = tile.offset == 0 ? sum_lanes(sum) : out[i] + sum_lanes(sum);
      }
    });
  }

  /// `total += sum of weights[i] * (the slice of entry i)`.
  template <typename T>
  C10_NOINLINE void accumulate(HeadSlice<T> slice, const Math<T>* weights, Math<T>* total) const {
    for_each_tile<T>(slice.dim, [=, this]<int n>(Tile<T, n> tile) __attribute__((always_inline)) {
      constexpr int kVectors = tile.kVectors;
      Vec<T> sums[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = Vec<T>(0);
      }
      for (int64_t i = 0; i < count; ++i) {
        prefetch(tile_of(i + kPrefetchEntries, slice, tile.offset), tile.kElements);
        const T* row = tile_of(i, slice, tile.offset);
        const Vec<T> weight(weights[i]);
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = at::vec::fmadd(weight, tile.read(row, v), sums[v]);
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        tile.write(total + tile.offset, v, tile.read(total + tile.offset, v) + sums[v]);
      }
    });
  }

  const int64_t begin;
  const int64_t count;

 private:
  template <typename T>
  C10_ALWAYS_INLINE const T* tile_of(int64_t entry, HeadSlice<T> slice, int64_t offset) const {
    const T* start = slice.data + offset + rows_[entry] * slice.row_stride;
    asm("" : "+r"(start));  // Or GCC keeps each vector's offset in a register, and spills.
    return start;
  }

  int64_t rows_[kChunkEntries + kPrefetchEntries];
};

template <typename Body>
C10_ALWAYS_INLINE void for_each_chunk(const PatternView& pattern, int64_t row, const Body& body) {
  const int64_t end = pattern.crow[row + 1];
  for (int64_t begin = pattern.crow[row]; begin < end; begin += kChunkEntries) {
    body(Chunk(pattern, row, begin));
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
