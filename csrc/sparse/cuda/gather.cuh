// Walks a row's entries and gathers from dense operands of shape `[rows, heads, dim]`.
//
// Rows are shared out as in rows.cuh. A team's columns cover several heads, with a few lanes for
// each, and each lane moves a pack of features at once. A thread takes a few entries at a time.
// An op should issue all their loads before it uses any, and none behind a branch, so that it waits
// for memory once.
#pragma once

#include <array>

#include "csrc/sparse/cuda/rows.cuh"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom::cuda {

/// How heads and features map to columns and tiles.
struct FeatureLayout {
  int64_t heads;
  int head_lane_bits;     // log2 of the lanes for one head
  int64_t feature_tiles;  // for each tile of heads
};

/// What a kernel is compiled for. A vector is wide if one warp cannot hold it at once.
template <typename Element, int pack, bool may_be_wide>
struct Form {
  using T = Element;
  static constexpr int kPack = pack;
  static constexpr bool kMayBeWide = may_be_wide;
  // The forms that need the fewest registers and the most.
  static constexpr bool kIsLight = std::is_same_v<T, float> && !may_be_wide;
  static constexpr bool kIsHeavy = pack > 1 && may_be_wide;
};

template <typename Form, int entries, bool is_block>
class Gather {
 public:
  using T = typename Form::T;
  using M = Math<T>;
  static constexpr int kPack = Form::kPack;
  static constexpr int kEntries = entries;
  using Numbers = std::array<M, kEntries>;  // one for each entry at hand
  using Places = std::array<int64_t, kEntries>;
  using Features = std::array<M, kPack>;  // this thread's part of an output vector

  /// The row's vector in an operand, with this thread's part of it loaded.
  struct Own {
    const T* part;
    Pack<T, kPack> values;
  };

  /// The same for the vectors of the entries at hand.
  struct Others {
    const T* part;  // of column 0
    int64_t dim;
    Pack<T, kPack> values[kEntries];
  };

  __device__ Gather(const PatternView& pattern, const FeatureLayout& layout, Team<is_block> team,
                    const Row& row, int64_t tile)
      : team_(team),
        col_(pattern.col),
        heads_(layout.heads),
        head_lanes_(1 << layout.head_lane_bits),
        row_(row.index),
        next_(row.begin + team.slice()) {
    const int64_t head_tile = Form::kMayBeWide ? tile / layout.feature_tiles : tile;
    head_ = (head_tile * team.width() + team.column()) >> layout.head_lane_bits;
    const int64_t feature_tile = Form::kMayBeWide ? tile % layout.feature_tiles : 0;
    feature_ = feature_tile * head_lanes_ * kPack + lane_start();
    has_vector_ = row.exists && head_ < heads_;
    first_other_ = pattern.column_base(row.index) * heads_ + head_;
    left_ = has_vector_ ? team.steps(row) : 0;
    load_next_columns();
  }

  /// Takes the next entries. It is false for the whole warp at once, so that every lane reaches the
  /// shuffles in the loop that it controls.
  __device__ bool advance() {
    first_ = next_;
    count_ = next_count();
    columns_ = next_columns_;
    next_ += kEntries * team_.depth();
    left_ -= count_;
    load_next_columns();
    return __any_sync(kAllLanes, has(0));
  }

  __device__ bool has(int i) const { return i < count_; }
  /// The number of entry i's vector in a gathered operand.
  __device__ int64_t other(int i) const { return first_other_ + int64_t{columns_[i]} * heads_; }
  __device__ Team<is_block> team() const { return team_; }
  __device__ int64_t row() const { return row_; }
  __device__ int64_t head() const { return head_; }
  __device__ bool has_vector() const { return has_vector_; }
  /// The same for the whole block.
  __device__ bool in_first_tile() const { return feature_ == lane_start(); }
  /// True for one of the threads that share a head and a slice.
  __device__ bool leads_head() const { return feature_ == 0; }

  /// The places of the entries' numbers in a `[nnz, heads]` array, which may be in another `order`.
  /// An absent entry gets the place of the pattern's first.
  __device__ Places places(Indices order = {}) const {
    Places places;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      places[i] = has(i) ? first_ + i * team_.depth() : 0;
    }
    look_up(order, places);
#pragma unroll
    for (int64_t& place : places) {
      place = place * heads_ + head_;
    }
    return places;
  }

  /// `array[place(i)]` for each entry, or 0 for an absent one.
  template <typename U, typename Place>
  __device__ Numbers numbers(const void* array, const Place& place) const {
    std::array<U, kEntries> loaded{};
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (has(i)) {
        loaded[i] = static_cast<const U*>(array)[place(i)];
      }
    }
    Numbers numbers;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      numbers[i] = static_cast<M>(loaded[i]);
    }
    return numbers;
  }

  template <typename U>
  __device__ void store(void* array, const Places& places, const Numbers& numbers) const {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      if (has(i) && leads_head()) {
        write<U>(array, places[i], numbers[i]);
      }
    }
  }

  __device__ Own own(const void* operand, int64_t dim) const {
    const T* part = static_cast<const T*>(operand) + own_start(dim);
    return {part, has_vector_ && feature_ < dim ? load_pack<kPack>(part) : Pack<T, kPack>{}};
  }

  __device__ Others others(const void* operand, int64_t dim) const {
    return load(static_cast<const T*>(operand) + first_other_ * dim + feature_, dim,
                feature_ < dim);
  }

  /// The whole warp must call this.
  __device__ Numbers dots(const Own& own, const Others& others) const {
    Numbers sums;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      sums[i] = in_first_tile() ? dot(own.values, others.values[i]) : 0;
    }
    for_remaining_parts(others.dim, [&](int64_t offset) {
      const Pack<T, kPack> mine = load_pack<kPack>(own.part + offset);
      const Others theirs = load(others.part + offset, others.dim, true);
#pragma unroll
      for (int i = 0; i < kEntries; ++i) {
        sums[i] += dot(mine, theirs.values[i]);
      }
    });
    return warp_reduce(sums, Sum(), head_lanes_);
  }

  /// The whole warp must call this.
  __device__ M dot(const Own& a, const Own& b, int64_t dim) const {
    M sum = in_first_tile() ? dot(a.values, b.values) : 0;
    for_remaining_parts(dim, [&](int64_t offset) {
      sum += dot(load_pack<kPack>(a.part + offset), load_pack<kPack>(b.part + offset));
    });
    return warp_reduce(sum, Sum(), head_lanes_);
  }

  /// Absent entries need finite weights.
  __device__ static void accumulate(Features& sums, const Numbers& weights, const Others& others) {
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        sums[j] += weights[i] * static_cast<M>(others.values[i][j]);
      }
    }
  }

  /// Writes the total of all slices' `factor * sums` to `out[row]`. All teams must call this. An
  /// op's second output needs `slot` 1.
  __device__ void store_total(void* out, int64_t dim, Features sums, M factor = 1,
                              int slot = 0) const {
    sums = team_.reduce(sums, Sum());
    if (team_.join_sums(sums, slot)) {
      store_row(out, dim, sums.data(), factor);
    }
  }

  /// The same for sums that are totals already.
  __device__ void store_row(void* out, int64_t dim, const M* sums, M factor) const {
    Pack<T, kPack> totals;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      totals[j] = static_cast<T>(sums[j] * factor);
    }
    if (has_vector_ && team_.slice() == 0 && feature_ < dim) {
      store_pack(static_cast<T*>(out) + own_start(dim), totals);
    }
  }

 private:
  __device__ uint32_t lane_start() const { return (threadIdx.x & (head_lanes_ - 1)) * kPack; }
  __device__ int64_t own_start(int64_t dim) const {
    return (row_ * heads_ + head_) * dim + feature_;
  }
  __device__ int next_count() const { return left_ < kEntries ? left_ : kEntries; }

  /// They travel while the op works on the entries at hand. Only their low words are read.
  __device__ void load_next_columns() {
    const int words = col_.is_64_bit ? 2 : 1;
    const auto* first = static_cast<const uint32_t*>(col_.data) + next_ * words;
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      next_columns_[i] = i < next_count() ? first[i * team_.depth() * words] : 0;
    }
  }

  __device__ Others load(const T* part, int64_t dim, bool has_part) const {
    // It fits, as do the columns; see `check_limits`.
    const uint32_t row_bytes =
        static_cast<uint32_t>(heads_) * static_cast<uint32_t>(dim) * sizeof(T);
    Others others{part, dim, {}};
#pragma unroll
    for (int i = 0; i < kEntries; ++i) {
      const char* address = reinterpret_cast<const char*>(part) + uint64_t{columns_[i]} * row_bytes;
      if (has(i) && has_part) {
        others.values[i] = load_pack<kPack>(reinterpret_cast<const T*>(address));
      }
    }
    return others;
  }

  /// Calls `body` with the offset from the loaded part of each part of a wide vector that a dot
  /// product still lacks. All tiles add in one order, since a softmax would magnify any difference,
  /// so only the first starts from the loaded part.
  template <typename Body>
  __device__ void for_remaining_parts(int64_t dim, const Body& body) const {
    if constexpr (Form::kMayBeWide) {
#pragma unroll 1
      for (int64_t feature = lane_start(); has_vector_ && feature < dim;
           feature += head_lanes_ * kPack) {
        if (feature != feature_ || !in_first_tile()) {
          body(feature - feature_);
        }
      }
    }
  }

  __device__ static M dot(const Pack<T, kPack>& a, const Pack<T, kPack>& b) {
    M sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      sum += static_cast<M>(a[j]) * static_cast<M>(b[j]);
    }
    return sum;
  }

  Team<is_block> team_;
  Indices col_;
  uint32_t heads_;
  int head_lanes_;
  int64_t row_;
  uint32_t head_;
  uint32_t feature_;  // the first of this thread's part
  bool has_vector_;
  int64_t first_other_;  // the number of column 0's vector in a gathered operand
  int64_t first_ = 0;    // of the entries at hand
  int count_ = 0;
  int64_t next_;
  int64_t left_;  // how many of this thread's entries follow
  std::array<uint32_t, kEntries> columns_{};
  std::array<uint32_t, kEntries> next_columns_{};
};

}  // namespace sparseloom::cuda
