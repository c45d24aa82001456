// One launch covers all features of a math type. A block belongs to one of them, and a group of
// lanes to one bag, or to several where each is a single id.
#pragma once

#include <span>

#include "csrc/embedding/lookup/cuda/columns.cuh"
#include "csrc/embedding/lookup/cuda/jobs.cuh"
#include "csrc/embedding/table/views.h"

namespace sparseloom::cuda {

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
__device__ void run_bag(const Jobs<PlacedJob<Job>>& jobs, [[maybe_unused]] Extra... extra) {
  const PlacedJob<Job> placed = jobs[jobs.owner_of(blockIdx.x)];
  const int64_t group = (thread_index() - placed.first * kBlockSize) >> (__ffs(placed.lanes) - 1);
  const int64_t bag = group * bags_per_group<M>(placed.job.bags);
  if (bag < placed.job.bags.count) {
    const int lane = threadIdx.x & (placed.lanes - 1);
    body(placed.job, bag,
         Columns{lane * kColumnsPerLane, placed.lanes, static_cast<int>(placed.job.dim)}, extra...);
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
  launch<run_bag<M, body, Job, Extra...>, kResident<M, 3>>(context, Grid{blocks},
                                                           Jobs(context, placed), extra...);
}

}  // namespace sparseloom::cuda
