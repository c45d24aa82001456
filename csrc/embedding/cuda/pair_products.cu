// A thread for each number of the result. The threads of an example are neighbours, so its fields
// are read from memory once and then from the cache.
#include <sparseloom/core/dispatch.h>
#include <sparseloom/embedding/pair_products_kernel.h>
#include <sparseloom/embedding/cuda/jobs.cuh>

#include <cmath>

namespace sparseloom {
namespace cuda {
namespace {

struct Fields {
  const Field* list;
  int count;
  int64_t examples;
  int64_t width;

  template <typename T>
  __device__ const T* values(int field, int64_t example) const {
    return static_cast<const T*>(list[field].values) + example * list[field].stride;
  }
};

template <typename Args>
Fields upload_fields(const Args& args, CudaContext& context) {
  return {upload(context, std::vector(args.fields.begin(), args.fields.end())),
          static_cast<int>(args.fields.size()), args.examples, args.width};
}

template <typename T>
__device__ void multiply_pair(const Fields& fields, T* out, int64_t stride) {
  const int64_t pairs = pairs_among(fields.count);
  const int64_t example = thread_index() / pairs;
  const int64_t pair = thread_index() % pairs;
  if (example >= fields.examples) {
    return;
  }
  const int later = static_cast<int>((1 + std::sqrt(8.0 * pair + 1)) / 2);
  const T* a = fields.values<T>(later, example);
  const T* b = fields.values<T>(static_cast<int>(pair - pairs_among(later)), example);
  T sum = 0;
  for (int64_t column = 0; column < fields.width; ++column) {
    sum += a[column] * b[column];
  }
  out[example * stride + pair] = sum;
}

template <typename T>
__device__ void sum_gradient(const Fields& fields, const T* grad_out, int64_t stride) {
  const int64_t column = thread_index() % fields.width;
  const int own = static_cast<int>(thread_index() / fields.width % fields.count);
  const int64_t example = thread_index() / fields.width / fields.count;
  if (example >= fields.examples) {
    return;
  }
  T sum = 0;
  for (int other = 0; other < fields.count; ++other) {
    if (other != own) {
      const int64_t pair = other < own ? pairs_among(own) + other : pairs_among(other) + own;
      sum += grad_out[example * stride + pair] * fields.values<T>(other, example)[column];
    }
  }
  const Field& field = fields.list[own];
  static_cast<T*>(field.gradient)[example * field.stride + column] = sum;
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const PairProductsArgs& args, CudaContext& context) {
  const cuda::Fields fields = cuda::upload_fields(args, context);
  const cuda::Grid grid = cuda::grid_for(args.examples * pairs_among(fields.count));
  dispatch_math(args.dtype, [&]<typename T>() {
    cuda::launch<cuda::multiply_pair<T>>(context, grid, fields, static_cast<T*>(args.out),
                                         args.stride);
  });
}

template <>
void run_cuda(const PairProductsBackwardArgs& args, CudaContext& context) {
  const cuda::Fields fields = cuda::upload_fields(args, context);
  const cuda::Grid grid = cuda::grid_for(args.examples * fields.count * args.width);
  dispatch_math(args.dtype, [&]<typename T>() {
    cuda::launch<cuda::sum_gradient<T>>(context, grid, fields, static_cast<const T*>(args.grad_out),
                                        args.stride);
  });
}

}  // namespace sparseloom
