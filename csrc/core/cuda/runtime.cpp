#include "csrc/core/cuda/runtime.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "csrc/core/check.h"
#include "csrc/core/cuda/context.h"

namespace sparseloom::cuda {
namespace {

/// Lets this thread allocate while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check_status(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check_status(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

/// One device's fault flag, and the host memory that its kernels report to. All methods need that
/// device to be current.
class FaultLog {
 public:
  FaultLog() {
    const RelaxedCapture relaxed;
    check_status(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check_status(cudaMalloc(&flag_.is_set, sizeof(int)));
    flag_.reported = allocate_mapped<Fault*>(1);
    clear();
  }

  FaultFlag flag() const { return flag_; }
  bool has_report() const { return *flag_.reported != nullptr; }
  /// A forked child inherits this object, but cannot use the GPU.
  bool is_ours() const { return process_ == getpid(); }

  Fault* slot(const std::string& subject) {
    const std::lock_guard lock(mutex_);
    Fault*& slot = slots_[subject];
    if (slot == nullptr) {
      if (next_slot_ == end_slot_) {
        const RelaxedCapture relaxed;
        next_slot_ = allocate_mapped<Fault>(kSlotsPerAllocation);
        end_slot_ = next_slot_ + kSlotsPerAllocation;
      }
      slot = next_slot_++;
    }
    return slot;
  }

  void wait_and_raise() {
    // Kernels already queued may hold the bad indices, so the flag stays set until they are done.
    check_status(cudaDeviceSynchronize());
    const std::lock_guard lock(mutex_);
    if (!has_report()) {
      return;
    }
    const Fault* reported = *flag_.reported;
    const auto entry = std::ranges::find(slots_, reported, &Slots::value_type::second);
    const Fault fault = *reported;
    clear();
    TORCH_INTERNAL_ASSERT(entry != slots_.end());
    throw_fault(
        fault, c10::str(entry->first, " ", describe(fault),
                        " (found on the GPU; sparseloom's results since that call are not valid)"));
  }

 private:
  using Slots = std::unordered_map<std::string, Fault*>;
  static constexpr size_t kSlotsPerAllocation = 1024;

  /// Host memory that kernels can write to, at the same address.
  template <typename T>
  static T* allocate_mapped(size_t count) {
    void* memory = nullptr;
    check_status(cudaHostAlloc(&memory, sizeof(T[1]) * count, cudaHostAllocMapped));
    return static_cast<T*>(memory);
  }

  void clear() {
    *flag_.reported = nullptr;
    check_status(cudaMemsetAsync(flag_.is_set, 0, sizeof(int), stream_));
    check_status(cudaStreamSynchronize(stream_));
  }

  const pid_t process_ = getpid();
  cudaStream_t stream_ = nullptr;  // Our own, since any of torch's may be capturing.
  FaultFlag flag_{};
  std::mutex mutex_;
  Slots slots_;
  Fault* next_slot_ = nullptr;
  Fault* end_slot_ = nullptr;
};

// Never freed: at exit, the CUDA runtime may be gone already.
std::array<std::atomic<FaultLog*>, C10_COMPILE_TIME_MAX_GPUS> logs;

FaultLog& log_of(const c10::cuda::CUDAGuard& guard) {
  std::atomic<FaultLog*>& log = logs.at(guard.current_device().index());
  if (log == nullptr) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (log == nullptr) {
      log = new FaultLog();
    }
  }
  return *log;
}

/// The allocator reuses memory in stream order, so it may be released while kernels are queued.
class TorchContext final : public CudaContext {
 public:
  using CudaContext::CudaContext;

 private:
  void* allocate(size_t bytes) override {
    return scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

  std::vector<c10::DataPtr> scratch_;
};

}  // namespace

void with_context(c10::Device device, c10::function_ref<void(CudaContext&)> body) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  FaultLog& log = log_of(guard);
  if (log.has_report() && !is_capturing(stream)) {
    log.wait_and_raise();
  }
  TorchContext context(stream, log.flag());
  body(context);
}

Fault* fault_slot(c10::Device device, const std::string& subject) {
  const c10::cuda::CUDAGuard guard(device);
  return log_of(guard).slot(subject);
}

bool is_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return is_capturing(c10::cuda::getCurrentCUDAStream());
}

void wait_for_stream_and_raise(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  check_status(cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream()));
  if (FaultLog& log = log_of(guard); log.has_report()) {
    log.wait_and_raise();
  }
}

void wait_and_raise(std::optional<c10::Device> device) {
  for (c10::DeviceIndex index = 0; index < C10_COMPILE_TIME_MAX_GPUS; ++index) {
    FaultLog* log = logs[index];
    const bool wanted = !device || !device->has_index() || device->index() == index;
    if (wanted && log != nullptr && log->is_ours()) {
      const c10::cuda::CUDAGuard guard(index);
      log->wait_and_raise();
    }
  }
}

}  // namespace sparseloom::cuda
