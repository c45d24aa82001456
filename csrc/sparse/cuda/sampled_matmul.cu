// See gather.cuh for how threads divide the work.
#include <sparseloom/sparse/sampled_matmul_kernel.h>

#include <sparseloom/sparse/cuda/gather.cuh>

namespace sparseloom {
namespace cuda {
namespace {

struct SampledMatmul {
  SampledMatmulArgs args;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    while (gather.advance()) {
      const auto dots = gather.dots(args.q, args.k, args.dim);
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        if (gather.has(i) && gather.leads_head()) {
          write<T>(args.out, gather.element(i), dots[i]);
        }
      }
    }
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const SampledMatmulArgs& args, CudaContext& context) {
  const bool aligned = cuda::are_aligned(args.q, args.k);
  cuda::dispatch_packs(args.dtype, aligned, args.dim, [&]<typename T, int pack>() {
    const auto layout = cuda::feature_layout(args.heads, args.dim, 0, pack);
    cuda::gather_rows<T, pack>(context, args.pattern, layout, cuda::SampledMatmul{args});
  });
}

}  // namespace sparseloom
