// Rows are shared out as in rows.cuh, with a column for each head.
#include "csrc/sparse/cuda/rows.cuh"
#include "csrc/sparse/sum_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

template <typename T>
struct SumRow {
  static constexpr Join kJoin = Join::Once;
  SumArgs args;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const Share share(team, row, tile, args.heads);
    Wrapping<T> total = 0;
    for_each_indexed(
        team, row, share.count, args.order,
        [&](int64_t entry) { return read<T>(args.values, entry * args.heads + share.head); },
        [&](int64_t, Math<T> value) { total += static_cast<Wrapping<T>>(value); });
    total = team.reduce(total, Sum());
    if (team.join_sums(total) && row.exists && team.slice() == 0 && share.head < args.heads) {
      write<T>(args.out, row.index * args.heads + share.head, total);
    }
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const SumArgs& args, CudaContext& context) {
  cuda::dispatch_all(args.dtype, [&]<typename T>() {
    cuda::for_each_row(context, args.crow, args.rows, args.nnz, cuda::tiling_for(args.heads),
                       cuda::SumRow<T>{args});
  });
}

}  // namespace sparseloom
