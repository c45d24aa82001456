// A merge path. The entries of A and B are merged in order, A's first among equals, and the work is
// divided by steps of that merge, so long rows cost no more than short ones.
//   merge: a thread finds where its 64 steps start, takes them, and notes the repeated columns;
//   scan:  a prefix sum gives the number of the union's entries before each tile of steps;
//   fill:  the rows and the plan follow from the tiles, without the columns.
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/union_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// Some steps of the merge, with a bit for each.
struct Tile {
  static constexpr int64_t kSteps = 64;

  uint64_t from_b;
  uint64_t repeats;  // B's entries that A has too
  int64_t a_start;
};

struct Path {
  int64_t steps;
  Tile* tiles;      // [count()]
  int64_t* before;  // [count() + 1], the union's entries before each tile

  __host__ __device__ int64_t count() const { return steps / Tile::kSteps + 1; }
  __device__ int64_t entries_before(int64_t step) const {
    const int64_t tile = step / Tile::kSteps;
    const int64_t within = step % Tile::kSteps;
    return before[tile] + within - __popcll(tiles[tile].repeats & ((uint64_t{1} << within) - 1));
  }
};

__device__ int64_t steps_before(const UnionArgs& args, int64_t row) {
  return args.a.crow[row] + args.b.crow[row];
}

/// The row that holds `step`, which is `first` or a later one.
__device__ int64_t row_at(const UnionArgs& args, int64_t step, int64_t first) {
  const auto is_over = [&](int64_t row) { return steps_before(args, row + 1) <= step; };
  return is_over(first) ? partition_point(first + 1, args.a.flat_rows(), is_over) : first;
}

/// A thread for each tile, and one for the end.
__device__ void merge_tiles(const UnionArgs& args, const Path& path) {
  const int64_t index = thread_index();
  const int64_t first = index * Tile::kSteps;
  const auto steps = static_cast<int>(std::clamp<int64_t>(path.steps - first, 0, +Tile::kSteps));
  Tile tile{0, 0, args.a.nnz};
  if (steps > 0) {
    int64_t row = row_at(args, first, 0);
    const int64_t a_begin = args.a.crow[row];
    int64_t a_end = args.a.crow[row + 1];
    int64_t b_end = args.b.crow[row + 1];
    int64_t a = tile.a_start =
        partition_point(std::max(a_begin, first - b_end), std::min(a_end, first - args.b.crow[row]),
                        [&](int64_t i) { return args.a.col[i] <= args.b.col[first - 1 - i]; });
    int64_t b = first - a;
    int64_t latest_of_a = a > a_begin ? args.a.col[a - 1] : -1;
    for (int step = 0; step < steps; ++step) {
      if (a == a_end && b == b_end) {
        row = row_at(args, first + step, row + 1);
        a_end = args.a.crow[row + 1];
        b_end = args.b.crow[row + 1];
        latest_of_a = -1;
      }
      const int64_t of_a = a < a_end ? args.a.col[a] : INT64_MAX;
      const int64_t of_b = b < b_end ? args.b.col[b] : INT64_MAX;
      if (of_b < of_a) {
        tile.from_b |= uint64_t{1} << step;
        tile.repeats |= uint64_t{of_b == latest_of_a} << step;
        ++b;
      } else {
        latest_of_a = of_a;
        ++a;
      }
    }
  }
  if (index < path.count()) {
    path.tiles[index] = tile;
  }
  if (index <= path.count()) {
    path.before[index] = steps - __popcll(tile.repeats);
  }
}

__device__ void fill_rows(const UnionArgs& args, const Path& path) {
  if (const int64_t row = thread_index(); row <= args.a.flat_rows()) {
    args.crow.set(row, path.entries_before(steps_before(args, row)));
  }
}

/// A thread for each block of the plan, which walks the tiles that hold it.
__device__ void fill_plan(const UnionArgs& args, const Path& path) {
  const int64_t first = thread_index() * PlanBlock::kEntries;
  if (first >= path.before[path.count()]) {
    return;
  }
  const int64_t start =
      partition_point(1, path.count(), [&](int64_t i) { return path.before[i] <= first; }) - 1;
  Tile tile = path.tiles[start];
  int64_t a = tile.a_start;
  auto entry = static_cast<int>(path.before[start] - first - 1);  // within the block
  PlanBlock block{};
  for (int64_t step = start * Tile::kSteps; step < path.steps; ++step) {
    if (step % Tile::kSteps == 0) {
      tile = path.tiles[step / Tile::kSteps];
    }
    const bool is_from_b = (tile.from_b >> step % Tile::kSteps & 1) != 0;
    const bool is_new = (tile.repeats >> step % Tile::kSteps & 1) == 0;
    if (is_new && ++entry == 0) {
      block.a_start = a;
      block.b_start = step - a;
    }
    if (entry == PlanBlock::kEntries) {
      break;
    }
    const uint64_t bit = entry >= 0 ? uint64_t{1} << entry : 0;
    block.in_a |= is_from_b ? 0 : bit;
    block.in_b |= is_from_b ? bit : 0;
    a += is_from_b ? 0 : 1;
  }
  args.plan[thread_index()] = block;
}

/// A thread for each entry of the union.
__device__ void list_shared(const IntersectionArgs& args) {
  const int64_t entry = thread_index();
  if (entry >= args.nnz) {
    return;
  }
  const PlanBlock block = args.plan[entry / PlanBlock::kEntries];
  const uint64_t bit = uint64_t{1} << entry % PlanBlock::kEntries;
  const uint64_t both = block.in_a & block.in_b;
  if ((both & bit) != 0) {
    const uint64_t earlier = bit - 1;
    const int64_t shared =
        block.shared_before(entry / PlanBlock::kEntries) + __popcll(both & earlier);
    args.a_positions[shared] = block.a_start + __popcll(block.in_a & earlier);
    args.b_positions[shared] = block.b_start + __popcll(block.in_b & earlier);
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const UnionArgs& args, CudaContext& context) {
  cuda::Path path{args.a.nnz + args.b.nnz};
  path.tiles = context.scratch<cuda::Tile>(path.count());
  path.before = context.scratch<int64_t>(path.count() + 1);
  cuda::launch<cuda::merge_tiles>(context, cuda::grid_for(path.count() + 1), args, path);
  context.exclusive_sum(path.before, path.count() + 1);
  cuda::launch<cuda::fill_rows>(context, cuda::grid_for(args.a.flat_rows() + 1), args, path);
  const int64_t blocks = ceil_div(path.steps, PlanBlock::kEntries);
  cuda::launch<cuda::fill_plan>(context, cuda::grid_for(blocks), args, path);
}

template <>
void run_cuda(const IntersectionArgs& args, CudaContext& context) {
  cuda::launch<cuda::list_shared>(context, cuda::grid_for(args.nnz), args);
}

}  // namespace sparseloom
