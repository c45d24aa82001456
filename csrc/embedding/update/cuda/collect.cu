// Takes the activations' gradients from backward, and checks that their sums cannot overflow.
#include "csrc/embedding/lookup/cuda/bags.cuh"
#include "csrc/embedding/update/collect_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

template <typename M>
__device__ void collect(const CollectJob& job, int64_t first, Columns columns, bool* overflow) {
  const int64_t count = std::min<int64_t>(job.bags.count - first, bags_per_group<M>(job.bags));
  const M* upstream = static_cast<const M*>(job.upstream) + first * job.stride;
  const M divisor = job.bags.divisor<M>(first, job.combiner);  // which is 1 for single ids
  const M weight = job.bags.weights == nullptr ? 1 : job.bags.largest_weight<M>(first);
  const M limit = job.limit<M>() / (weight > 1 ? weight : 1);
  unsigned unsound = 0;  // a bit for each bag
  for (; columns.any(); columns.advance()) {
    Held<M> values[kRowsInFlight<M>];
#pragma unroll
    for (int bag = 0; bag < kRowsInFlight<M>; ++bag) {
      values[bag] = columns.load(bag < count ? upstream + bag * job.stride : nullptr);
    }
#pragma unroll
    for (int bag = 0; bag < kRowsInFlight<M>; ++bag) {
      if (bag < count) {
        M* out = static_cast<M*>(job.out) + (first + bag) * job.dim;
        columns.for_each([&](int i, int column) {
          M value = values[bag][i];
          if (divisor != 1) {
            value = divisor == 0 ? 0 : value / divisor;
          }
          const bool is_sound = std::isfinite(weight) && std::abs(value) <= limit;
          out[column] = is_sound ? value : 0;
          unsound |= is_sound ? 0 : 1U << bag;
        });
      }
    }
  }
  for (; unsound != 0; unsound &= unsound - 1) {
    if (job.bags.largest_weight<M>(first + __ffs(unsound) - 1) != 0) {
      *overflow = true;
    }
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const CollectArgs& args, CudaContext& context) {
  cuda::launch_bags<float, cuda::collect<float>>(context, args.jobs, args.overflow);
  cuda::launch_bags<double, cuda::collect<double>>(context, args.jobs, args.overflow);
}

}  // namespace sparseloom
