// Rows are shared out as in rows.cuh, with a column for each head.
#include "csrc/sparse/cuda/rows.cuh"
#include "csrc/sparse/edge_scores_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

template <typename T>
struct EdgeScores {
  static constexpr Join kJoin = Join::Nothing;
  EdgeScoresArgs args;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const Share share(team, row, tile, args.heads);
    if (share.count == 0) {
      return;
    }
    const auto term = [&](const void* operand, int64_t index) {
      return static_cast<Wrapping<T>>(read<T>(operand, index * args.heads + share.head));
    };
    const Wrapping<T> own = args.u == nullptr ? 0 : term(args.u, row.index);
    if (args.v == nullptr) {
#pragma unroll 1
      for (int64_t step = 0; step < share.count; ++step) {
        write<T>(args.out, share[step], own);
      }
      return;
    }
    const int64_t base = args.pattern.column_base(row.index);
    for_each_indexed(
        team, row, share.count, args.pattern.col,
        [&](int64_t column) { return term(args.v, base + column); },
        [&](int64_t step, Wrapping<T> other) {
          write<T>(args.out, share[step], args.u == nullptr ? other : own + other);
        });
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const EdgeScoresArgs& args, CudaContext& context) {
  const PatternView& pattern = args.pattern;
  cuda::dispatch_all(args.dtype, [&]<typename T>() {
    cuda::for_each_row(context, pattern.crow, pattern.flat_rows(), pattern.nnz,
                       cuda::tiling_for(args.heads), cuda::EdgeScores<T>{args});
  });
}

}  // namespace sparseloom
