// Stands in for CUDA's host functions. All work is done at once.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

enum cudaError_t {
  cudaSuccess,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
constexpr unsigned cudaStreamNonBlocking = 1;
constexpr unsigned cudaHostAllocMapped = 2;

struct CUstream_st {};
using cudaStream_t = CUstream_st*;

namespace emulation {

inline int device = 0;
inline CUstream_st streams[2];
inline int device_waits = 0;
inline int stream_waits = 0;
inline bool capturing = false;
inline cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

/// Runs what is one launch on a GPU. The parameters hold the addresses that it uses.
void run_on_device(std::initializer_list<std::span<const std::byte>> parameters,
                   const std::function<void()>& work);

/// The status of a call that a capture allows only in relaxed mode.
inline cudaError_t unsafe_call() {
  return capturing && capture_mode != cudaStreamCaptureModeRelaxed
             ? cudaErrorStreamCaptureUnsupported
             : cudaSuccess;
}

}  // namespace emulation

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "not allowed in a capture"; }

template <typename T>
cudaError_t cudaMalloc(T** memory, size_t bytes) {
  *memory = static_cast<T*>(std::malloc(bytes));
  return emulation::unsafe_call();
}
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t /*stream*/) {
  emulation::run_on_device({}, [=] { std::memset(data, byte, bytes); });
  return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  ++emulation::stream_waits;
  return emulation::unsafe_call();
}
inline cudaError_t cudaDeviceSynchronize() {
  ++emulation::device_waits;
  return emulation::capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = emulation::capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, emulation::capture_mode);
  return cudaSuccess;
}
