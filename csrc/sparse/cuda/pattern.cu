// One thread for each entry, tuple or offset.
//
// Torch's own ops index with the rows of entries and with a transpose's order, and on garbage they
// would break the CUDA context. So those kernels are safe on any indices, and run after a fault.
#include "csrc/core/cuda/fault.cuh"
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

__device__ void find_entry_rows(const EntryRowsArgs& args) {
  const int64_t entry = thread_index();
  if (entry < args.nnz) {
    args.out[entry] = row_of(args.crow, args.rows, entry);
  }
}

/// Pairs each entry with its flat row in the transpose.
__device__ void pair_with_columns(const PatternView& pattern, CudaContext::Pairs pairs,
                                  int64_t* entry_rows) {
  const int64_t entry = thread_index();
  if (entry < pattern.nnz) {
    const int64_t row = row_of(pattern.crow, pattern.flat_rows(), entry);
    const int64_t matrix = row / std::max<int64_t>(pattern.rows, 1);
    pairs.keys[entry] = matrix * pattern.columns + static_cast<uint64_t>(pattern.col[entry]);
    pairs.values[entry] = entry;
    entry_rows[entry] = row - matrix * pattern.rows;
  }
}

__device__ void fill_transpose(const TransposeArgs& args, CudaContext::Pairs sorted,
                               const int64_t* entry_rows) {
  const PatternView& pattern = args.pattern;
  const int64_t i = thread_index();
  if (i < pattern.nnz) {
    args.order[i] = sorted.values[i];
    args.col.set(i, entry_rows[sorted.values[i]]);
  }
  if (i <= pattern.batch * pattern.columns) {
    args.crow.set(i, partition_point(0, pattern.nnz, [&](int64_t entry) {
                    return sorted.keys[entry] < static_cast<uint64_t>(i);
                  }));
  }
}

__device__ void linearize(const LinearizeArgs& args) {
  const int64_t tuple = thread_index();
  if (tuple < args.nnz) {
    uint64_t position = 0;  // The indices are not checked yet, so this may wrap around.
    for (int64_t dim = 0; dim < args.rank; ++dim) {
      position = position * args.sizes[dim] + args.indices[tuple * args.rank + dim];
    }
    args.out[tuple] = static_cast<int64_t>(position);
  }
}

__device__ Fault probe_tuple(const LinearizeArgs& args, int64_t tuple) {
  for (int64_t dim = 0; dim < args.rank; ++dim) {
    const int64_t index = args.indices[tuple * args.rank + dim];
    if (index < 0 || index >= args.sizes[dim]) {
      return {Fault::Kind::OutOfRange, tuple, index, args.sizes[dim]};
    }
  }
  return tuple == 0 || args.out[tuple] > args.out[tuple - 1]
             ? Fault{}
             : Fault{Fault::Kind::UnsortedTuples, tuple};
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const EntryRowsArgs& args, CudaContext& context) {
  cuda::launch_despite_faults<cuda::find_entry_rows>(context, cuda::grid_for(args.nnz), args);
}

template <>
void run_cuda(const TransposeArgs& args, CudaContext& context) {
  const int64_t nnz = args.pattern.nnz;
  const int64_t new_rows = args.pattern.batch * args.pattern.columns;
  const CudaContext::Pairs pairs{context.scratch<uint64_t>(nnz), context.scratch<int64_t>(nnz)};
  auto* entry_rows = context.scratch<int64_t>(nnz);
  cuda::launch_despite_faults<cuda::pair_with_columns>(context, cuda::grid_for(nnz), args.pattern,
                                                       pairs, entry_rows);
  const auto key_bits = static_cast<int>(std::bit_width<uint64_t>(new_rows));
  const CudaContext::Pairs sorted = context.sort_by_key(pairs, nnz, key_bits);
  cuda::launch_despite_faults<cuda::fill_transpose>(
      context, cuda::grid_for(std::max(nnz, new_rows + 1)), args, sorted, entry_rows);
}

template <>
void run_cuda(const LinearizeArgs& args, CudaContext& context) {
  cuda::launch<cuda::linearize>(context, cuda::grid_for(args.nnz), args);
  cuda::report_first_fault<cuda::probe_tuple>(context, args, args.nnz, args.fault);
}

}  // namespace sparseloom
