// One launch covers all features. A block belongs to one of them, and a group of lanes to one bag.
#include <sparseloom/embedding/lookup_kernel.h>
#include <sparseloom/core/cuda/dtype.cuh>
#include <sparseloom/core/cuda/fault.cuh>
#include <sparseloom/embedding/cuda/jobs.cuh>

namespace sparseloom {
namespace cuda {
namespace {

__device__ void resolve(const ResolveArgs& args, FaultFlag flag) {
  const int64_t i = thread_index();
  if (i >= args.entries) {
    return;
  }
  const int64_t id = args.ids[i];
  int64_t row = args.mode == IdMode::Hashed ? args.hashed_row(id) : kUnknownRow;
  if (args.mode == IdMode::Checked) {
    row = id;
    if (args.is_outside(id)) {
      row = kNoRow;
      report_fault(flag, args.fault, {Fault::Kind::OutOfRange, i, id, args.table_rows});
    }
  }
  args.rows[i] = args.is_padding(id) ? kNoRow : row;
}

template <typename Job>
struct PlacedJob {
  int64_t first;  // block
  int lanes;
  Job job;
};

template <auto body, typename Job, typename... Extra>
__device__ void run_bag(const PlacedJob<Job>* jobs, int count, [[maybe_unused]] Extra... extra) {
  const PlacedJob<Job> placed = jobs[owner_of(jobs, count, blockIdx.x)];
  const int64_t bag = (thread_index() - placed.first * kBlockSize) / placed.lanes;
  if (bag < placed.job.bags.count) {
    const int lane = threadIdx.x % placed.lanes;
    body(placed.job, bag, Columns{lane, placed.lanes, static_cast<int>(placed.job.dim)}, extra...);
  }
}

/// Runs `body(job, bag, columns, extra...)` on each lane of each bag.
template <auto body, typename Job, typename... Extra>
void launch_bags(CudaContext& context, std::span<const Job> jobs, Extra... extra) {
  std::vector<PlacedJob<Job>> placed;
  int64_t blocks = 0;
  for (const Job& job : jobs) {
    placed.push_back({blocks, lanes_for(job.dim), job});
    blocks += ceil_div(job.bags.count * placed.back().lanes, kBlockSize);
  }
  launch<run_bag<body, Job, Extra...>>(context, Grid{blocks}, upload(context, placed),
                                       static_cast<int>(placed.size()), extra...);
}

template <typename T>
__device__ void pool(const LookupJob& job, int64_t bag, Columns columns) {
  using M = Math<T>;
  const M divisor = job.bags.divisor<M>(bag, job.combiner);
  const int64_t end = job.bags.end(bag);
  M* out = static_cast<M*>(job.out) + bag * job.dim;
  for (; columns.any(); columns.advance()) {
    M sums[kColumnsPerLane] = {};
    for (int64_t entry = job.bags.begin(bag); entry < end; ++entry) {
      if (const int64_t row = job.bags.rows[entry]; row >= 0 && row < job.table_rows) {
        const T* values = static_cast<const T*>(job.table) + row * job.dim;
        const M weight = job.bags.weight<M>(entry);
        columns.for_each(
            [&](int i, int column) { sums[i] += weight * static_cast<M>(values[column]); });
      }
    }
    columns.for_each(
        [&](int i, int column) { out[column] = divisor == 0 ? 0 : sums[i] / divisor; });
  }
}

/// One launch serves tables of several dtypes, and the dispatchers in dispatch.h are host code.
__device__ void pool_any(const LookupJob& job, int64_t bag, Columns columns) {
  switch (job.dtype) {
    case Dtype::Float64:
      return pool<double>(job, bag, columns);
    case Dtype::BFloat16:
      return pool<__nv_bfloat16>(job, bag, columns);
    case Dtype::Float16:
      return pool<__half>(job, bag, columns);
    default:
      return pool<float>(job, bag, columns);
  }
}

template <typename M>
__device__ void collect(const CollectJob& job, int64_t bag, Columns columns, bool* overflow) {
  const M divisor = job.bags.divisor<M>(bag, job.combiner);
  const M weight = job.bags.largest_weight<M>(bag);
  const M limit = job.limit<M>() / (weight > 1 ? weight : 1);
  const M* upstream = static_cast<const M*>(job.upstream) + bag * job.stride;
  M* out = static_cast<M*>(job.out) + bag * job.dim;
  for (int column = columns.first; column < columns.dim; column += columns.lanes) {
    const M value = divisor == 0 ? 0 : upstream[column] / divisor;
    const bool is_sound = std::isfinite(weight) && std::abs(value) <= limit;
    out[column] = is_sound ? value : 0;
    if (!is_sound && weight != 0) {
      *overflow = true;
    }
  }
}

__device__ void collect_any(const CollectJob& job, int64_t bag, Columns columns, bool* overflow) {
  if (job.dtype == Dtype::Float64) {
    collect<double>(job, bag, columns, overflow);
  } else {
    collect<float>(job, bag, columns, overflow);
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const ResolveArgs& args, CudaContext& context) {
  // The rows outlive the fault, in a batch that may still be dequeued.
  cuda::launch_despite_faults<cuda::resolve>(context, cuda::grid_for(args.entries), args,
                                             context.flag);
}

template <>
void run_cuda(const LookupArgs& args, CudaContext& context) {
  cuda::launch_bags<cuda::pool_any>(context, args.jobs);
}

template <>
void run_cuda(const CollectArgs& args, CudaContext& context) {
  cuda::launch_bags<cuda::collect_any>(context, args.jobs, args.overflow);
}

}  // namespace sparseloom
