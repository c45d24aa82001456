// A stand-in for cuda:0. Our kernels run on it under the emulation, and torch's ops on the CPU.
// Its memory cannot be read by other host code, which therefore crashes as it would with a GPU.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <atomic>

namespace stand_in {

inline const c10::Device kDevice(c10::kCUDA, 0);
inline thread_local c10::StreamId current_stream = 0;

/// Since the process began.
struct Counts {
  std::atomic<int64_t> launches;
  std::atomic<int64_t> waits;         // by torch's ops; the emulation counts our own
  std::atomic<int64_t> unsafe_frees;  // of memory that another stream had used, and not recorded
};
inline Counts counts;

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

/// Where the host may read the device memory at `address`.
void* host_view_of(const void* address);
void record_stream(const void* address, c10::StreamId stream);

/// Has the CPU run each of torch's ops that has a kernel for CUDA.
void replace_torch_kernels();

}  // namespace stand_in
