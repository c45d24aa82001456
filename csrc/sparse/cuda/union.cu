// The work is divided by entries, so long rows cost no more than short ones.
//   count: each entry of B finds its place among A's entries, and whether A lacks it;
//   scan:  a prefix sum gives the number of such extra entries before each;
//   fill:  the two add up to its place in the union, from which the rows and the plan follow.
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/union_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// For each entry of B, how many entries come before it.
struct Ranks {
  int64_t* in_a;   // [b.nnz]
  int64_t* extra;  // [b.nnz + 1], of those that only B has

  __device__ int64_t in_union(int64_t entry) const { return in_a[entry] + extra[entry]; }
};

/// A thread for each entry of B, and one for the end.
__device__ void count(const UnionArgs& args, const Ranks& ranks) {
  const int64_t entry = thread_index();
  if (entry == args.b.nnz) {
    ranks.extra[entry] = 0;
  }
  if (entry >= args.b.nnz) {
    return;
  }
  const int64_t row = row_of(args.b.crow, args.b.flat_rows(), entry);
  const int64_t column = args.b.col[entry];
  const int64_t end = args.a.crow[row + 1];
  const int64_t place =
      partition_point(args.a.crow[row], end, [&](int64_t i) { return args.a.col[i] < column; });
  ranks.in_a[entry] = place;
  ranks.extra[entry] = place == end || args.a.col[place] != column;
}

__device__ void fill_rows(const UnionArgs& args, const Ranks& ranks) {
  const int64_t row = thread_index();
  if (row <= args.a.flat_rows()) {
    args.crow.set(row, args.a.crow[row] + ranks.extra[args.b.crow[row]]);
  }
}

/// A thread for each block of the plan. A has every entry but B's extra ones.
__device__ void fill_plan(const UnionArgs& args, const Ranks& ranks) {
  const int64_t begin = thread_index() * PlanBlock::kEntries;
  const int64_t end = std::min(begin + PlanBlock::kEntries, args.a.nnz + ranks.extra[args.b.nnz]);
  if (begin >= end) {
    return;
  }
  const int64_t b_start =
      partition_point(0, args.b.nnz, [&](int64_t entry) { return ranks.in_union(entry) < begin; });
  PlanBlock block{~uint64_t{0} >> (PlanBlock::kEntries - (end - begin)), 0,
                  begin - ranks.extra[b_start], b_start};
  for (int64_t entry = b_start; entry < args.b.nnz && ranks.in_union(entry) < end; ++entry) {
    const uint64_t bit = uint64_t{1} << (ranks.in_union(entry) - begin);
    block.in_b |= bit;
    if (ranks.extra[entry + 1] != ranks.extra[entry]) {
      block.in_a &= ~bit;
    }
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
  const int64_t b_nnz = args.b.nnz;
  const cuda::Ranks ranks{context.scratch<int64_t>(b_nnz), context.scratch<int64_t>(b_nnz + 1)};
  cuda::launch<cuda::count>(context, cuda::grid_for(b_nnz + 1), args, ranks);
  context.exclusive_sum(ranks.extra, b_nnz + 1);
  cuda::launch<cuda::fill_rows>(context, cuda::grid_for(args.a.flat_rows() + 1), args, ranks);
  const int64_t blocks = ceil_div(args.a.nnz + b_nnz, PlanBlock::kEntries);
  cuda::launch<cuda::fill_plan>(context, cuda::grid_for(blocks), args, ranks);
}

template <>
void run_cuda(const IntersectionArgs& args, CudaContext& context) {
  cuda::launch<cuda::list_shared>(context, cuda::grid_for(args.nnz), args);
}

}  // namespace sparseloom
