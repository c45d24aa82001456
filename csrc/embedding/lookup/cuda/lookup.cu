// From rows to activations.
#include "csrc/embedding/lookup/cuda/bags.cuh"
#include "csrc/embedding/lookup/lookup_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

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
        [&](int i, int /*column*/) { sums[i] = divisor == 0 ? 0 : sums[i] / divisor; });
    columns.store(out, sums);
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

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const LookupArgs& args, CudaContext& context) {
  cuda::launch_bags<float, cuda::pool_in_float>(context, args.jobs);
  cuda::launch_bags<double, cuda::pool<double>>(context, args.jobs);
}

}  // namespace sparseloom
