// What the host side of a CUDA kernel works with. No torch header may be included here.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "csrc/core/check_kernel.h"

namespace sparseloom {
namespace cuda {

/// Set by the first kernel that meets a bad index, and cleared when the host raises the error.
struct FaultFlag {
  int* is_set;                // in device memory
  Fault* volatile* reported;  // in host memory: the slot that describes the fault, or null
};

inline void check_status(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // Or CUB would report it again.
    const char* remedy = status == cudaErrorNoKernelImageForDevice
                             ? ". It was built for other GPUs: rebuild it on this machine, or name "
                               "this GPU in TORCH_CUDA_ARCH_LIST."
                         : status == cudaErrorUnsupportedPtxVersion
                             ? ". The driver is older than the CUDA Toolkit that built it: rebuild "
                               "it on this machine, or update the driver."
                             : "";
    throw std::runtime_error(std::string("sparseloom: CUDA error: ") + cudaGetErrorString(status) +
                             remedy);
  }
}

}  // namespace cuda

/// Lasts for one `run_cuda`. Everything is queued on one stream, and nothing waits for the device.
struct CudaContext {
  CudaContext(cudaStream_t stream, cuda::FaultFlag flag) : stream(stream), flag(flag) {}
  virtual ~CudaContext() = default;

  /// Uninitialised device memory, for the kernels queued through this context.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(sizeof(T[1]) * count));
  }

  // Unlike kernels, the following run even while the fault flag is set. Any data is safe for them.

  template <typename T>
  void fill_zero(T* data, int64_t count) {
    if (count > 0) {
      cuda::check_status(cudaMemsetAsync(data, 0, sizeof(T) * count, stream));
    }
  }

  /// Replaces each element with the sum of those before it.
  void exclusive_sum(int64_t* data, int64_t count);

  struct Pairs {
    uint64_t* keys;
    int64_t* values;
  };
  /// A stable sort by keys, which are below `2^key_bits`. Overwrites `pairs`; the result is either
  /// there or in scratch memory.
  Pairs sort_by_key(Pairs pairs, int64_t count, int key_bits);

  const cudaStream_t stream;
  const cuda::FaultFlag flag;

 private:
  virtual void* allocate(size_t bytes) = 0;
};

}  // namespace sparseloom
