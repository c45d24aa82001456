// One thread for each value of the result. It walks one row, and searches another for the partner
// of each term, so that nothing is added by two threads.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/sparse/cuda/search.cuh"
#include "csrc/sparse/product_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// The first entry of [begin, end) whose column is not below `column`.
__device__ int64_t first_at(Indices col, int64_t begin, int64_t end, int64_t column) {
  return partition_point(begin, end, [&](int64_t entry) { return col[entry] < column; });
}

template <typename T>
__device__ void multiply_sparse(const ProductArgs& args) {
  const auto& [a, b, c, heads, dtype] = args.patterns;
  const int64_t entry = thread_index() / heads;
  const int64_t head = thread_index() % heads;
  if (entry >= c.nnz) {
    return;
  }
  const int64_t row = row_of(c.crow, c.flat_rows(), entry);
  const int64_t column = c.col[entry];
  const int64_t base = a.column_base(row);
  T total = 0;
  for (int64_t in_a = a.crow[row], a_end = a.crow[row + 1]; in_a < a_end; ++in_a) {
    const int64_t k = base + a.col[in_a];
    const int64_t end = b.crow[k + 1];
    for (int64_t in_b = first_at(b.col, b.crow[k], end, column);
         in_b < end && b.col[in_b] == column; ++in_b) {
      total += read<T>(args.a, in_a * heads + head) * read<T>(args.b, in_b * heads + head);
    }
  }
  write<T>(args.c, thread_index(), total);
}

template <typename T>
__device__ void differentiate_sparse(const ProductBackwardArgs& args) {
  const auto& [a, b, c, heads, dtype] = args.patterns;
  const int64_t entry = thread_index() / heads;
  const int64_t head = thread_index() % heads;
  if (entry >= a.nnz) {
    return;
  }
  const int64_t row = row_of(a.crow, a.flat_rows(), entry);
  const int64_t k = a.column_base(row) + a.col[entry];
  const int64_t end = c.crow[row + 1];
  int64_t in_c = c.crow[row];
  T total = 0;
  for (int64_t in_b = b.crow[k], b_end = b.crow[k + 1]; in_b < b_end; ++in_b) {
    in_c = first_at(c.col, in_c, end, b.col[in_b]);
    if (in_c < end && c.col[in_c] == b.col[in_b]) {
      total += read<T>(args.c, in_c * heads + head) * read<T>(args.b, in_b * heads + head);
    }
  }
  write<T>(args.a, thread_index(), total);
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const ProductArgs& args, CudaContext& context) {
  const cuda::Grid grid = cuda::grid_for(args.patterns.c.nnz * args.patterns.heads);
  dispatch_math(args.patterns.dtype,
                [&]<typename T>() { cuda::launch<cuda::multiply_sparse<T>>(context, grid, args); });
}

template <>
void run_cuda(const ProductBackwardArgs& args, CudaContext& context) {
  const cuda::Grid grid = cuda::grid_for(args.patterns.a.nnz * args.patterns.heads);
  dispatch_math(args.patterns.dtype, [&]<typename T>() {
    cuda::launch<cuda::differentiate_sparse<T>>(context, grid, args);
  });
}

}  // namespace sparseloom
