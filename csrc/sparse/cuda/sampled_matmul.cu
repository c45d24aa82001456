// See gather.cuh for how threads divide the work.
#include "csrc/sparse/cuda/gather_rows.cuh"
#include "csrc/sparse/sampled_matmul_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

struct SampledMatmul {
  template <typename Form>
  static constexpr int kEntries = 4;
  template <typename Form>
  static constexpr int kResidentRows = Form::kIsLight ? 4 : 2;
  static constexpr Join kJoin = Join::Nothing;
  SampledMatmulArgs args;

  template <typename Gather>
  __device__ void operator()(Gather& gather) const {
    using T = typename Gather::T;
    const auto q = gather.own(args.q, args.dim);
    while (gather.advance()) {
      const auto dots = gather.dots(q, gather.others(args.k, args.dim));
      gather.template store<T>(args.out, gather.places(), dots);
    }
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const SampledMatmulArgs& args, CudaContext& context) {
  const cuda::Operands operands{args.dtype,    args.heads, args.dim,
                                /*out_dim=*/0, args.dim,   cuda::are_aligned(args.q, args.k)};
  cuda::gather_rows(context, args.pattern, operands, cuda::SampledMatmul{args});
}

}  // namespace sparseloom
