// Takes the activations' gradients from backward, and checks that their sums cannot overflow.
#include "csrc/core/cuda/fault.cuh"
#include "csrc/embedding/lookup/cuda/bags.cuh"
#include "csrc/embedding/update/collect_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

template <typename M>
__device__ void collect(const CollectJob& job, int64_t first, Columns columns, Probe probe) {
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
        columns.for_each([&](int i, int /*column*/) {
          M value = values[bag][i];
          if (divisor != 1) {
            value = divisor == 0 ? 0 : value / divisor;
          }
          const bool is_sound = std::isfinite(weight) && std::abs(value) <= limit;
          values[bag][i] = is_sound ? value : 0;
          unsound |= is_sound ? 0 : 1U << bag;
        });
        columns.store(static_cast<M*>(job.out) + (first + bag) * job.dim, values[bag]);
      }
    }
  }
  for (; unsound != 0; unsound &= unsound - 1) {
    if (job.bags.largest_weight<M>(first + __ffs(unsound) - 1) != 0) {
      probe.note_overflow();
    }
  }
}

/// Few enough that a factor of 1 costs next to nothing.
constexpr int64_t kRescalingBlocks = 1024;

__device__ void rescale(const Jobs<RescaleJob>& jobs, Probe probe, double most, FaultFlag flag,
                        Fault* fault) {
  if (fault != nullptr && thread_index() == 0 && !std::isfinite(probe.value())) {
    report_fault(flag, fault, {Fault::Kind::NotFinite});
  }
  const double factor = RescaleArgs::factor(probe, most);
  for (int index = 0; factor != 1 && index < jobs.count(); ++index) {
    const RescaleJob job = jobs[index];
    for (int64_t i = thread_index(); i < job.count; i += int64_t{gridDim.x} * kBlockSize) {
      job.dtype == Dtype::Float64
          ? write<double>(job.values, i, read<double>(job.values, i) * factor)
          : write<float>(job.values, i, read<float>(job.values, i) * static_cast<float>(factor));
    }
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const CollectArgs& args, CudaContext& context) {
  cuda::launch_bags<float, cuda::collect<float>>(context, args.jobs, args.probe);
  cuda::launch_bags<double, cuda::collect<double>>(context, args.jobs, args.probe);
}

template <>
void run_cuda(const RescaleArgs& args, CudaContext& context) {
  int64_t longest = 1;
  for (const RescaleJob& job : args.jobs) {
    longest = std::max(longest, job.count);
  }
  const cuda::Grid grid{std::min(cuda::grid_for(longest).blocks, cuda::kRescalingBlocks)};
  const cuda::Jobs<RescaleJob> jobs(context, {args.jobs.begin(), args.jobs.end()});
  cuda::launch<cuda::rescale>(context, grid, jobs, args.probe, args.most, context.flag, args.fault);
}

}  // namespace sparseloom
