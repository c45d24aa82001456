// The bridge from tensors to kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/core/cuda/runtime.h"
#include "csrc/core/kernel.h"

namespace sparseloom {

/// The instruction set that torch chose, which honours ATEN_CPU_CAPABILITY.
Isa cpu_isa();

Dtype dtype_of(const at::Tensor& tensor);

/// Uninitialised memory for a kernel's result; on the CPU, from `result_allocator`.
at::Tensor empty_output(at::IntArrayRef sizes, const at::TensorOptions& options);

/// Whether `tensor` is all of some host memory that no one else can see, and so is ours to reuse.
bool is_ours_alone(const at::Tensor& tensor);

// These take contiguous tensors, and give null for an undefined one.
inline const void* input_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}
inline void* output_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}
inline Indices indices_of(const at::Tensor& tensor) {
  return {input_of(tensor), tensor.defined() && tensor.scalar_type() == at::kLong};
}
inline MutableIndices mutable_indices_of(const at::Tensor& tensor) {
  return {output_of(tensor), tensor.defined() && tensor.scalar_type() == at::kLong};
}

/// Runs the kernel that takes `Args`, in the instruction set that torch chose.
template <typename Args>
void launch_on_cpu(const Args& args) {
#ifdef __x86_64__
  if (cpu_isa() == Isa::AVX512) {
    return run_cpu<Isa::AVX512>(args);
  }
  if (cpu_isa() == Isa::AVX2) {
    return run_cpu<Isa::AVX2>(args);
  }
#endif
  run_cpu<Isa::DEFAULT>(args);
}

template <typename Args>
void launch_on_gpu(at::Device device, [[maybe_unused]] const Args& args) {
#ifdef SPARSELOOM_CUDA
  if (device.is_cuda()) {
    return cuda::with_context(device, [&](CudaContext& context) { run_cuda(args, context); });
  }
#endif
  TORCH_CHECK(false, "this build of sparseloom has no kernels for device ", device);
}

/// Runs the kernel that takes `Args` on `device`.
template <typename Args>
void launch(at::Device device, const Args& args) {
  device.is_cpu() ? launch_on_cpu(args) : launch_on_gpu(device, args);
}

}  // namespace sparseloom
