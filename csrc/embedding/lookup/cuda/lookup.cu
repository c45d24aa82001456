// One launch covers all features of a math type. A block belongs to one of them, and a group of
// lanes to one bag, or to several where each is a single id.
#include "csrc/embedding/lookup/lookup_kernel.h"
#include "csrc/core/cuda/fault.cuh"
#include "csrc/embedding/lookup/cuda/columns.cuh"
#include "csrc/embedding/lookup/cuda/jobs.cuh"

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

template <typename M>
__host__ __device__ int bags_per_group(const BagsView& bags) {
  return bags.offsets == nullptr ? kRowsInFlight<M> : 1;
}

template <typename M, auto body, typename Job, typename... Extra>
__device__ void run_bag(const PlacedJob<Job>* jobs, int count, [[maybe_unused]] Extra... extra) {
  const PlacedJob<Job> placed = jobs[owner_of(jobs, count, blockIdx.x)];
  const int64_t group = (thread_index() - placed.first * kBlockSize) >> (__ffs(placed.lanes) - 1);
  const int64_t bag = group * bags_per_group<M>(placed.job.bags);
  if (bag < placed.job.bags.count) {
    const int lane = threadIdx.x & (placed.lanes - 1);
    body(placed.job, bag, Columns{lane, placed.lanes, static_cast<int>(placed.job.dim)}, extra...);
  }
}

/// Runs `body(job, bag, columns, extra...)` on each lane of each group, with its first bag, for
/// the jobs whose math type is M.
template <typename M, auto body, typename Job, typename... Extra>
void launch_bags(CudaContext& context, std::span<const Job> jobs, Extra... extra) {
  std::vector<PlacedJob<Job>> placed;
  int64_t blocks = 0;
  for (const Job& job : jobs) {
    if ((job.dtype == Dtype::Float64) != std::is_same_v<M, double>) {
      continue;
    }
    placed.push_back({blocks, lanes_for(job.dim), job});
    const int64_t groups = ceil_div(job.bags.count, bags_per_group<M>(job.bags));
    blocks += ceil_div(groups * placed.back().lanes, kBlockSize);
  }
  launch<run_bag<M, body, Job, Extra...>, kResident<M, 3>>(
      context, Grid{blocks}, upload(context, placed), static_cast<int>(placed.size()), extra...);
}

/// The rows of the entries from `first`, as far as `end`.
template <typename T>
__device__ void find_rows(WeightedRow<T> (&rows)[kRowsInFlight<T>], const LookupJob& job,
                          int64_t first, int64_t end) {
#pragma unroll
  for (int i = 0; i < kRowsInFlight<T>; ++i) {
    const int64_t entry = std::min(first + i, end - 1);  // A branch would hold later loads back.
    const int64_t row = job.bags.rows[entry];
    const auto weight = job.bags.weight<Math<T>>(entry);
    const bool has_row = first + i < end && row >= 0 && row < job.table_rows;
    rows[i] = has_row ? WeightedRow<T>{static_cast<const T*>(job.table) + row * job.dim, weight}
                      : WeightedRow<T>{};
  }
}

template <typename T>
__device__ void copy_rows(const LookupJob& job, int64_t first, Columns columns) {
  WeightedRow<T> rows[kRowsInFlight<T>];
  find_rows(rows, job, first, job.bags.count);
  for (; columns.any(); columns.advance()) {
    const auto values = load_rows(rows, columns);
#pragma unroll
    for (int i = 0; i < kRowsInFlight<T>; ++i) {
      if (first + i < job.bags.count) {
        columns.store(static_cast<Math<T>*>(job.out) + (first + i) * job.dim, values[i]);
      }
    }
  }
}

template <typename T>
__device__ void pool(const LookupJob& job, int64_t bag, Columns columns) {
  if (job.bags.offsets == nullptr) {
    return copy_rows<T>(job, bag, columns);
  }
  using M = Math<T>;
  const M divisor = job.bags.divisor<M>(bag, job.combiner);
  const int64_t end = job.bags.end(bag);
  M* out = static_cast<M*>(job.out) + bag * job.dim;
  for (; columns.any(); columns.advance()) {
    Held<M> sums{};
#pragma unroll 1
    for (int64_t entry = job.bags.begin(bag); entry < end; entry += kRowsInFlight<T>) {
      WeightedRow<T> rows[kRowsInFlight<T>];
      find_rows(rows, job, entry, end);
      accumulate(sums, rows, columns);
    }
    columns.for_each(
        [&](int i, int column) { out[column] = divisor == 0 ? 0 : sums[i] / divisor; });
  }
}

/// One launch serves tables of several dtypes, and the dispatchers in dispatch.h are host code.
__device__ void pool_in_float(const LookupJob& job, int64_t bag, Columns columns) {
  switch (job.dtype) {
    case Dtype::BFloat16:
      return pool<__nv_bfloat16>(job, bag, columns);
    case Dtype::Float16:
      return pool<__half>(job, bag, columns);
    default:
      return pool<float>(job, bag, columns);
  }
}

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
void run_cuda(const ResolveArgs& args, CudaContext& context) {
  // The rows outlive the fault, in a batch that may still be dequeued.
  cuda::launch_despite_faults<cuda::resolve>(context, cuda::grid_for(args.entries), args,
                                             context.flag);
}

template <>
void run_cuda(const LookupArgs& args, CudaContext& context) {
  cuda::launch_bags<float, cuda::pool_in_float>(context, args.jobs);
  cuda::launch_bags<double, cuda::pool<double>>(context, args.jobs);
}

template <>
void run_cuda(const CollectArgs& args, CudaContext& context) {
  cuda::launch_bags<float, cuda::collect<float>>(context, args.jobs, args.overflow);
  cuda::launch_bags<double, cuda::collect<double>>(context, args.jobs, args.overflow);
}

}  // namespace sparseloom
