// Where CUDA kernels meet torch: streams, memory and deferred faults. Defined only in CUDA builds.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>

#include "csrc/core/check_kernel.h"

namespace sparseloom::cuda {

/// Calls `body` under a device guard, with torch's current stream. First raises any fault that
/// earlier kernels have reported by now; it does not wait for them.
void with_context(c10::Device device, c10::function_ref<void(CudaContext&)> body);

/// Where kernels on `device` report faults about `subject`. It lasts as long as the process, since
/// a captured graph may hold it.
Fault* fault_slot(c10::Device device, const std::string& subject);

/// Waits for one device, or for all that have run our kernels, and raises any fault.
void wait_and_raise(std::optional<c10::Device> device);
/// Waits only for the current stream, unless there is a fault to raise.
void wait_for_stream_and_raise(c10::Device device);

/// Whether the current stream is being captured into a graph.
bool is_capturing(c10::Device device);

}  // namespace sparseloom::cuda
