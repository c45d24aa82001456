// A block belongs to one feature, and a thread to one of its ids and one of its offsets.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/fault.cuh"
#include "csrc/embedding/lookup/cuda/jobs.cuh"
#include "csrc/embedding/lookup/lookup_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

struct PlacedIntake {
  int64_t first;  // block
  IntakeJob job;
};

__device__ void resolve(const ResolveArgs& args, int64_t i, FaultFlag flag) {
  const int64_t id = args.ids[i];
  int64_t row = args.mode == IdMode::Hashed ? args.hashed_row(id) : kUnknownRow;
  if (args.mode == IdMode::Checked) {
    row = args.is_outside(id) ? kNoRow : id;
    report_first_up_to(flag, args.fault, i, [&](int64_t position) {
      const int64_t found = args.ids[position];
      return args.is_outside(found)
                 ? Fault{Fault::Kind::OutOfRange, position, found, args.table_rows}
                 : Fault{};
    });
  }
  args.rows[i] = args.is_padding(id) ? kNoRow : row;
}

__device__ void take_in(const Jobs<PlacedIntake>& jobs, FaultFlag flag) {
  const auto& [first, job] = jobs[jobs.owner_of(blockIdx.x)];
  const int64_t i = thread_index() - first * kBlockSize;
  if (i < job.ids.entries) {
    resolve(job.ids, i, flag);
    if (job.weights != nullptr) {
      job.weight_dtype == Dtype::Float64
          ? write<double>(job.weights, i, read<double>(job.given_weights, i))
          : write<float>(job.weights, i, read<float>(job.given_weights, i));
    }
  }
  if (const CheckOffsetsArgs& given = job.given_offsets;
      job.offsets != nullptr && i <= given.rows + 1) {
    report_first_up_to(flag, given.fault, i,
                       [&](int64_t position) { return probe_offsets(given, position); });
    if (i <= given.rows) {
      job.offsets[i] = given.offsets[i];
    }
  }
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const IntakeArgs& args, CudaContext& context) {
  std::vector<cuda::PlacedIntake> placed;
  int64_t blocks = 0;
  for (const IntakeJob& job : args.jobs) {
    placed.push_back({blocks, job});
    const int64_t probes = job.offsets != nullptr ? job.given_offsets.rows + 2 : 0;
    blocks += cuda::grid_for(std::max(job.ids.entries, probes)).blocks;
  }
  // The rows outlive a fault, in a batch that may still be dequeued.
  cuda::launch_despite_faults<cuda::take_in>(context, cuda::Grid{blocks},
                                             cuda::Jobs(context, placed), context.flag);
}

}  // namespace sparseloom
