// Walks a row's entries and gathers from dense operands of shape `[rows, heads, dim]`.
//
// Rows are shared out as in rows.cuh. A team's columns cover several heads, with a few lanes for
// each, and each lane moves `pack` features at once. A thread takes kGatherSize entries at a time,
// so that their loads are in flight together.
#pragma once

#include <sparseloom/sparse/pattern_kernel.h>

#include <sparseloom/sparse/cuda/rows.cuh>

namespace sparseloom::cuda {

constexpr int kGatherSize = 4;

/// How heads and features map to columns and tiles.
struct FeatureLayout {
  int64_t heads;
  int head_lane_bits;     // log2 of the lanes for one head
  int64_t feature_tiles;  // for each tile of heads
  Tiling tiling;
};

/// `dim` is the longest vector that is read, and `out_dim` the length of the one written, if any.
inline FeatureLayout feature_layout(int64_t heads, int64_t dim, int64_t out_dim, int pack) {
  const int head_lane_bits = lane_bits(dim / pack);
  const int head_bits = std::min(lane_bits(heads), kWarpBits - head_lane_bits);
  const int64_t feature_tiles = std::max<int64_t>(ceil_div(out_dim, pack << head_lane_bits), 1);
  const int64_t tiles = ceil_div(heads, 1 << head_bits) * feature_tiles;
  return {heads, head_lane_bits, feature_tiles, {head_lane_bits + head_bits, tiles}};
}

/// Calls `body.operator()<T, pack>()`. Packs need `aligned` operands and dims that they divide.
template <typename Body>
void dispatch_packs(Dtype dtype, bool aligned, int64_t common_dim, const Body& body) {
  dispatch_floating(dtype, [&]<typename T>() {
    if (aligned && common_dim % kPackSize<T> == 0) {
      body.template operator()<T, kPackSize<T>>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

template <typename T, int pack, bool is_block>
class Gather {
 public:
  using M = Math<T>;
  using Numbers = Pack<M, kGatherSize>;  // one for each entry at hand
  using Features = Pack<M, pack>;        // this thread's part of an output vector

  __device__ Gather(const PatternView& pattern, const FeatureLayout& layout, Team<is_block> team,
                    const Row& row, int64_t tile)
      : team_(team),
        col_(pattern.col),
        heads_(layout.heads),
        head_lanes_(1 << layout.head_lane_bits),
        head_((tile / layout.feature_tiles * team.width() + team.column()) >>
              layout.head_lane_bits),
        tile_start_(tile % layout.feature_tiles * head_lanes_ * pack),
        has_vector_(row.exists && head_ < heads_),
        row_(row.index),
        own_(row.index * heads_ + head_),
        column_base_(pattern.column_base(row.index)),
        next_(row.begin + team.slice()),
        end_(has_vector_ ? row.begin + row.length : 0) {}

  /// Takes the next entries. It is false for the whole warp at once, so that every lane reaches the
  /// shuffles in the loop that it controls.
  __device__ bool advance() {
    first_ = next_;
    next_ += kGatherSize * team_.depth();
#pragma unroll
    for (int i = 0; i < kGatherSize; ++i) {
      others_[i] = has(i) ? (column_base_ + col_[entry(i)]) * heads_ + head_ : 0;
    }
    return __any_sync(kAllLanes, has(0));
  }

  __device__ int64_t entry(int i) const { return first_ + i * team_.depth(); }
  __device__ bool has(int i) const { return entry(i) < end_; }
  /// The place of entry i's number in a `[nnz, heads]` array, which may be in another `order`.
  __device__ int64_t element(int i, Indices order = {}) const {
    return (order.data == nullptr ? entry(i) : order[entry(i)]) * heads_ + head_;
  }
  /// The number of entry i's vector in a gathered operand.
  __device__ int64_t other(int i) const { return others_[i]; }
  __device__ Team<is_block> team() const { return team_; }
  __device__ int64_t row() const { return row_; }
  __device__ int64_t head() const { return head_; }
  __device__ bool has_vector() const { return has_vector_; }
  /// The same for the whole block.
  __device__ bool in_first_tile() const { return tile_start_ == 0; }
  /// True for one of the threads that share a head and a slice.
  __device__ bool leads_head() const { return in_first_tile() && lane_start() == 0; }

  /// `own[row] . other[column]` for the entries at hand. The whole warp must call this.
  __device__ Numbers dots(const void* own, const void* other, int64_t dim) const {
    Numbers sums{};
    for (int64_t feature = lane_start(); has(0) && feature < dim; feature += head_lanes_ * pack) {
      const auto mine = load(own, own_, dim, feature);
      Pack<T, pack> theirs[kGatherSize];
      load_others(theirs, other, dim, feature);
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        sums[i] += dot(mine, theirs[i]);
      }
    }
    for (int distance = 1; distance < head_lanes_; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
      }
    }
    return sums;
  }

  /// `a[row] . b[row]`. The whole warp must call this.
  __device__ M own_dot(const void* a, const void* b, int64_t dim) const {
    M sum = 0;
    for (int64_t feature = lane_start(); has_vector_ && feature < dim;
         feature += head_lanes_ * pack) {
      sum += dot(load(a, own_, dim, feature), load(b, own_, dim, feature));
    }
    return warp_reduce(sum, Sum(), head_lanes_);
  }

  /// Adds `weights[i] * other[column]` for the entries at hand. Absent ones need finite weights.
  __device__ void accumulate(Features& sums, const Numbers& weights, const void* other,
                             int64_t dim) const {
    const int64_t feature = tile_start_ + lane_start();
    if (feature >= dim) {
      return;
    }
    Pack<T, pack> theirs[kGatherSize];
    load_others(theirs, other, dim, feature);
#pragma unroll
    for (int i = 0; i < kGatherSize; ++i) {
#pragma unroll
      for (int j = 0; j < pack; ++j) {
        sums[j] += weights[i] * static_cast<M>(theirs[i][j]);
      }
    }
  }

  /// Writes the total of all slices' `factor * sums` to `out[row]`. All teams must call this.
  __device__ void store(void* out, int64_t dim, const Features& sums, M factor = 1) const {
    Pack<T, pack> totals;
#pragma unroll
    for (int j = 0; j < pack; ++j) {
      totals[j] = static_cast<T>(team_.reduce(factor * sums[j], Sum()));
    }
    const int64_t feature = tile_start_ + lane_start();
    if (has_vector_ && team_.slice() == 0 && feature < dim) {
      store_pack(static_cast<T*>(out) + own_ * dim + feature, totals);
    }
  }

 private:
  __device__ int lane_start() const { return (threadIdx.x & (head_lanes_ - 1)) * pack; }

  __device__ static Pack<T, pack> load(const void* operand, int64_t vector, int64_t dim,
                                       int64_t feature) {
    return load_pack<pack>(static_cast<const T*>(operand) + vector * dim + feature);
  }

  __device__ void load_others(Pack<T, pack> (&packs)[kGatherSize], const void* operand, int64_t dim,
                              int64_t feature) const {
#pragma unroll
    for (int i = 0; i < kGatherSize; ++i) {
      packs[i] = has(i) ? load(operand, others_[i], dim, feature) : Pack<T, pack>{};
    }
  }

  __device__ static M dot(const Pack<T, pack>& a, const Pack<T, pack>& b) {
    M sum = 0;
#pragma unroll
    for (int j = 0; j < pack; ++j) {
      sum += static_cast<M>(a[j]) * static_cast<M>(b[j]);
    }
    return sum;
  }

  Team<is_block> team_;
  Indices col_;
  int64_t heads_;
  int head_lanes_;
  int64_t head_;
  int64_t tile_start_;  // the first feature that this tile writes
  bool has_vector_;
  int64_t row_;
  int64_t own_;  // the number of this row and head's vector in an operand
  int64_t column_base_;
  int64_t next_;
  int64_t end_;
  int64_t first_ = 0;
  int64_t others_[kGatherSize] = {};  // the vectors of the entries at hand
};

template <typename T, int pack, typename Op>
struct GatherRow {
  PatternView pattern;
  FeatureLayout layout;
  Op op;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    Gather<T, pack, is_block> gather(pattern, layout, team, row, tile);
    op(gather);
  }
};

/// Calls `op(gather)` on the device for every row and tile.
template <typename T, int pack, typename Op>
void gather_rows(CudaContext& context, const PatternView& pattern, const FeatureLayout& layout,
                 const Op& op) {
  for_each_row(context, pattern.crow, pattern.flat_rows(), pattern.nnz, layout.tiling,
               GatherRow<T, pack, Op>{pattern, layout, op});
}

}  // namespace sparseloom::cuda
