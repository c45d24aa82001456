// One probe for each position, numbered in the order in which the CPU looks for faults.
#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/fault.cuh"

namespace sparseloom {
namespace cuda {
namespace {

__device__ Fault probe_range(const CheckIndicesArgs& args, int64_t i) {
  const int64_t index = args.indices[i];
  return index >= 0 && index < args.limit ? Fault{}
                                          : Fault{Fault::Kind::OutOfRange, i, index, args.limit};
}

/// An index may step down only at the start of a row.
__device__ Fault probe_order(const CheckIndicesArgs& args, int64_t i) {
  if (i == 0 || !args.is_out_of_order(args.indices[i - 1], args.indices[i])) {
    return {};
  }
  const int64_t row = row_of(args.offsets, args.rows, i);
  return args.offsets[row] == i
             ? Fault{}
             : Fault{Fault::Kind::UnsortedInRow, i, args.indices[i], args.indices[i - 1], row};
}

template <typename T>
__device__ Fault probe_mask(const CheckUnmaskedArgs& args, int64_t i) {
  return CheckUnmaskedArgs::masks(read<T>(args.values, i))
             ? Fault{Fault::Kind::Masked, i / args.heads}
             : Fault{};
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const CheckOffsetsArgs& args, CudaContext& context) {
  cuda::report_first_fault<cuda::probe_offsets>(context, args, args.rows + 2, args.fault);
}

template <>
void run_cuda(const CheckIndicesArgs& args, CudaContext& context) {
  cuda::report_first_fault<cuda::probe_range>(context, args, args.entries, args.fault);
  if (args.offsets.data != nullptr) {
    cuda::report_first_fault<cuda::probe_order>(context, args, args.entries, args.fault);
  }
}

template <>
void run_cuda(const CheckUnmaskedArgs& args, CudaContext& context) {
  cuda::dispatch_all(args.dtype, [&]<typename T>() {
    cuda::report_first_fault<cuda::probe_mask<T>>(context, args, args.entries * args.heads,
                                                  args.fault);
  });
}

}  // namespace sparseloom
