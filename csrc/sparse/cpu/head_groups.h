// Dense operands, and how many of their heads the products and attention take at once.
//
// Wide operands whose rows are gathered many times are taken a few heads at a time, so that more of
// their rows stay in cache. Those heads are copied out first: at their stride in the operand they
// would all compete for a part of the cache's sets.
#pragma once

#include <sparseloom/detail/random.h>

#include "csrc/core/cpu/vec.h"
#include "csrc/core/parallel.h"
#include "csrc/core/scratch.h"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// How far ahead to prefetch, where there is little to do for each row.
constexpr int64_t kRowsAhead = 8;

struct HeadGroup {
  int64_t first;
  int64_t end;

  int64_t size() const { return end - first; }
};

/// One head's part of every row of a dense operand.
template <typename T>
struct HeadSlice {
  T* data;
  int64_t row_stride;
  int64_t dim;
};

/// A dense `[rows, heads, dim]` array, which holds all heads or one group's. T is const for inputs.
template <typename T>
struct DenseRows {
  using Pointer = std::conditional_t<std::is_const_v<T>, const void*, void*>;

  DenseRows(Pointer data, HeadGroup heads, int64_t dim)
      : data(static_cast<T*>(data)), heads(heads), width(heads.size() * dim), dim(dim) {}
  DenseRows(Pointer data, int64_t heads, int64_t dim) : DenseRows(data, {0, heads}, dim) {}

  T* at(int64_t row, int64_t head) const { return data + row * width + (head - heads.first) * dim; }
  HeadSlice<const T> head(int64_t index) const { return {at(0, index), width, dim}; }

  /// For an array that is taken row by row, perhaps with gaps for the other groups.
  void prefetch_after(int64_t row, HeadGroup group) const {
    prefetch(at(row + 1, group.first), group.size() * dim);
  }

  T* data;
  HeadGroup heads;
  int64_t width;
  int64_t dim;
};

/// An operand as the kernels gather a group's heads from it: itself, or a copy of those.
template <typename T>
class Gathered : public DenseRows<const T> {
 public:
  Gathered(const DenseRows<const T>& whole, int64_t rows, HeadGroup group)
      : DenseRows<const T>(whole.data, group, whole.dim) {
    if (group.size() == whole.heads.size()) {
      return;
    }
    const int64_t width = this->width;
    copy_ = make_scratch<T>(rows * width);
    this->data = copy_.get();
    parallel_for(rows, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        whole.prefetch_after(row + kRowsAhead, group);
        std::copy_n(whole.at(row, group.first), width, copy_.get() + row * width);
      }
    });
  }

 private:
  Scratch<T> copy_;
};

/// Whether nearly all entries are in runs of neighbouring columns, as in a window or a band.
inline bool is_made_of_runs(const PatternView& pattern) {
  constexpr int64_t kSamples = 128;
  int64_t scattered = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const int64_t entry = mix_bits(sample) % std::max<int64_t>(pattern.nnz - 1, 1);
    scattered += pattern.col[std::min(entry + 1, pattern.nnz - 1)] != pattern.col[entry] + 1;
  }
  return scattered < kSamples / 10;
}

/// Calls `body(group)` for groups that cover the heads of operands gathered by `pattern`'s columns.
template <typename T, typename Body>
void for_each_head_group(const PatternView& pattern, int64_t heads, int64_t dim, const Body& body) {
  constexpr int64_t kGroupBytes = 256;  // of a row; with less, each entry's own cost prevails
  constexpr int64_t kFewestUses = 16;   // of a row, on average, to repay its copy
  constexpr int64_t kCachedBytes = 512 << 10;
  // Rows that are further apart share few sets of the cache, which even a run soon fills.
  constexpr int64_t kWidestRowBytes = 2048;

  const int64_t head_bytes = std::max<int64_t>(dim * sizeof(T), 1);
  int64_t size = ceil_div(kGroupBytes, head_bytes);
  if (heads <= size || pattern.columns <= kCachedBytes / (heads * head_bytes) ||
      pattern.nnz / kFewestUses < pattern.flat_columns() ||
      (heads * head_bytes <= kWidestRowBytes && is_made_of_runs(pattern))) {
    size = heads;
  }
  for (int64_t first = 0; first < heads; first += size) {
    body(HeadGroup{first, std::min(first + size, heads)});
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
