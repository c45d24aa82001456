// See gather.cuh for how threads divide the work.
#include <sparseloom/sparse/matmul_kernel.h>

#include <sparseloom/sparse/cuda/gather.cuh>

namespace sparseloom {
namespace cuda {
namespace {

struct Matmul {
  MatmulArgs args;

  template <typename T, int pack, bool is_block>
  __device__ void operator()(Gather<T, pack, is_block>& gather) const {
    Pack<Math<T>, pack> sums{};
    while (gather.advance()) {
      int64_t elements[kGatherSize] = {};
      Pack<Math<T>, kGatherSize> weights{};
#pragma unroll
      for (int i = 0; i < kGatherSize; ++i) {
        if (gather.has(i)) {
          elements[i] = gather.element(i, args.order);
          weights[i] = args.has_math_values ? read<Math<T>>(args.values, elements[i])
                                            : read<T>(args.values, elements[i]);
        }
      }
      gather.accumulate(sums, weights, args.x, args.dim);
      if (args.dots != nullptr && gather.in_first_tile()) {
        const auto dots = gather.dots(args.y, args.x, args.dim);  // `x` is now in the L1 cache.
#pragma unroll
        for (int i = 0; i < kGatherSize; ++i) {
          if (gather.has(i) && gather.leads_head()) {
            write<T>(args.dots, elements[i], dots[i]);
          }
        }
      }
    }
    gather.store(args.out, args.dim, sums, static_cast<Math<T>>(args.scale));
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MatmulArgs& args, CudaContext& context) {
  const bool aligned = cuda::are_aligned(args.x, args.y, args.out);
  cuda::dispatch_packs(args.dtype, aligned, args.dim, [&]<typename T, int pack>() {
    const auto layout = cuda::feature_layout(args.heads, args.dim, args.dim, pack);
    cuda::gather_rows<T, pack>(context, args.pattern, layout, cuda::Matmul{args});
  });
}

}  // namespace sparseloom
