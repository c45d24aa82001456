// Rows that take a whole block. A very long one is cut into parts, which take a block each, and a
// second launch joins them. The queue is in no fixed order, but what is computed for a row never
// varies.
#pragma once

#include "csrc/sparse/cuda/team.cuh"

namespace sparseloom::cuda {

/// What must be covered for each row: `tiles` stretches, each of `2^width_bits` columns.
struct Tiling {
  int width_bits;
  int64_t tiles;

  int blocks_y() const { return static_cast<int>(std::min<int64_t>(tiles, kMaxBlocksY)); }
};

/// Enough to fill any GPU.
constexpr int64_t kMaxLongRowBlocks = 512;
constexpr int64_t kLeastPartLength = 16384;

class LongRows {
 public:
  struct Counts {
    unsigned long long parts;
    unsigned long long of_split_rows;
  };

  /// A part is a small share of the whole, and there are few enough to keep their states.
  static int64_t part_length_for(int64_t nnz) {
    return std::max(kLeastPartLength, nnz / (2 * kMaxLongRowBlocks));
  }

  /// For rows of more than `longer_than` entries. The caller zeroes `counts()`, if there are any.
  LongRows(CudaContext& context, Indices crow, int64_t nnz, Tiling tiling, int64_t longer_than)
      : crow_(crow),
        tiling_(tiling),
        part_length_(part_length_for(nnz)),
        most_splits_((nnz - 1) / part_length_),
        most_parts_(nnz / (longer_than + 1) + most_splits_) {
    if (most_parts_ > 0) {
      counts_ = context.scratch<Counts>(1);
      parts_ = context.scratch<Part>(most_parts_);
      states_ = context.scratch<PartStates>(2 * most_splits_ * tiling.tiles << tiling.width_bits);
    }
  }

  __host__ __device__ Counts* counts() const { return counts_; }
  __device__ int64_t part_length() const { return part_length_; }

  /// One thread calls this for the row.
  __device__ void add(int64_t row, int64_t length) const {
    const auto count = static_cast<int>(length > part_length_ ? ceil_div(length, part_length_) : 1);
    const uint64_t first = atomicAdd(&counts_->parts, count);
    const auto first_state =
        static_cast<int>(count > 1 ? atomicAdd(&counts_->of_split_rows, count) : 0);
#pragma unroll 1
    for (int number = 0; number < count; ++number) {
      parts_[first + number] = {row, number, count, first_state};
    }
  }

  /// Calls `op(team, row, tile)` for all that were added.
  template <typename Op>
  void run(CudaContext& context, const Op& op) const {
    const Grid grid{std::min(most_parts_, kMaxLongRowBlocks), kMaxBlockSize, tiling_.blocks_y()};
    launch<run_parts<Op>>(context, grid, op, *this, /*is_joining=*/false);
    if (Op::kJoin != Join::Nothing && most_splits_ > 0) {
      launch<run_parts<Op>>(context, grid, op, *this, /*is_joining=*/true);
    }
  }

  template <typename Op>
  __device__ static void run_parts(const Op& op, const LongRows& rows, bool is_joining) {
    const auto [width_bits, tiles] = rows.tiling_;
    for (uint64_t i = blockIdx.x; i < rows.counts_->parts; i += gridDim.x) {
      const Part part = rows.parts_[i];
      const bool joins_once = is_joining && Op::kJoin == Join::Once;
      if ((is_joining && part.count == 1) || (joins_once && part.number > 0)) {
        continue;
      }
      const int64_t begin = rows.crow_[part.row] + part.number * rows.part_length_;
      const int64_t length = std::min(rows.crow_[part.row + 1] - begin, rows.part_length_);
      for (int64_t tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
        Team<true> team{width_bits, kMaxBlockBits - width_bits};
        team.split = {
            part.count, part.number, is_joining,
            rows.states_ + ((part.first_state * tiles + tile) << width_bits) + team.column(),
            static_cast<int>(tiles << width_bits)};
        op(team, Row{true, part.row, begin, joins_once ? 0 : length}, tile);
      }
    }
  }

 private:
  struct Part {
    int64_t row;
    int number;
    int count;
    int first_state;
  };

  Indices crow_;
  Tiling tiling_;
  int64_t part_length_;
  int64_t most_splits_;
  int64_t most_parts_;
  Counts* counts_ = nullptr;
  Part* parts_ = nullptr;
  PartStates* states_ = nullptr;
};

}  // namespace sparseloom::cuda
