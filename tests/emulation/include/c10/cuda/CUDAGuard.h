// Stands in for torch's header: there are two devices, and each has one stream.
#pragma once

#include <c10/core/Device.h>
#include <cuda_runtime.h>

#define C10_COMPILE_TIME_MAX_GPUS 2

namespace c10::cuda {

class CUDAGuard {
 public:
  explicit CUDAGuard(DeviceIndex index) : before_(std::exchange(emulation::device, index)) {}
  explicit CUDAGuard(Device device) : CUDAGuard(device.index()) {}
  ~CUDAGuard() { emulation::device = before_; }

  Device current_device() const { return {kCUDA, static_cast<DeviceIndex>(emulation::device)}; }

 private:
  int before_;
};

inline cudaStream_t getCurrentCUDAStream() { return &emulation::streams[emulation::device]; }

}  // namespace c10::cuda
