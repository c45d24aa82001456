// See gather.cuh for how threads divide the work.
#include "csrc/sparse/cuda/gather_rows.cuh"
#include "csrc/sparse/matmul_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

template <bool with_dots>
struct Matmul {
  template <typename Form>
  static constexpr int kEntries = with_dots && Form::kIsHeavy ? 2 : 4;
  template <typename Form>
  static constexpr int kResidentRows = Form::kIsLight && !with_dots ? 3 : 2;
  static constexpr Join kJoin = Join::Once;
  MatmulArgs args;

  template <typename Gather>
  __device__ void operator()(Gather& gather) const {
    using T = typename Gather::T;
    const auto y = gather.own(args.y, with_dots ? args.dim : 0);
    typename Gather::Features sums{};
    while (gather.advance()) {
      const auto x = gather.others(args.x, args.dim);
      const auto places = gather.places(args.order);
      const auto place = [&](int i) { return places[i]; };
      const auto weights = args.has_math_values
                               ? gather.template numbers<Math<T>>(args.values, place)
                               : gather.template numbers<T>(args.values, place);
      if (with_dots && gather.in_first_tile()) {
        gather.template store<T>(args.dots, places, gather.dots(y, x));
      }
      gather.accumulate(sums, weights, x);
    }
    gather.store_total(args.out, args.dim, sums, static_cast<Math<T>>(args.scale));
  }
};

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MatmulArgs& args, CudaContext& context) {
  const cuda::Operands operands{args.dtype, args.heads,
                                args.dim,   args.dim,
                                args.dim,   cuda::are_aligned(args.x, args.y, args.out)};
  if (args.dots == nullptr) {
    cuda::gather_rows(context, args.pattern, operands, cuda::Matmul<false>{args});
  } else {
    cuda::gather_rows(context, args.pattern, operands, cuda::Matmul<true>{args});
  }
}

}  // namespace sparseloom
