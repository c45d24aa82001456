// What torch asks of a device: guards, streams, events and hooks. All work is done at once.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <cuda_runtime_api.h>
#include <torch/library.h>

#include "stand_in.h"

namespace stand_in {
namespace {

c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(++streams); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    return stream(++streams);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    record_stream(data.get(), on.id());
  }
  // NOLINTNEXTLINE(modernize-use-override): older versions of torch lack it
  bool isStreamCapturing(const c10::Stream&) const { return emulation::capturing; }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = &counts;
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { ++counts.waits; }
  void synchronizeStream(const c10::Stream&) const override { ++counts.waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++emulation::device_waits; }

  mutable std::atomic<c10::StreamId> streams = 0;
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  long versionCUDART() const override { return 0; }
  std::string showConfig() const override { return ""; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

}  // namespace

TORCH_LIBRARY(stand_in, library) {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)] = new Guard;
  c10::SetAllocator(c10::kCUDA, device_allocator(), /*priority=*/UINT8_MAX);
  // Torch has no way to replace its hooks. They hold no state, so ours fit in their place.
  static_assert(sizeof(Hooks) == sizeof(void*));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  replace_torch_kernels();

  library.def("counts", [] {
    return std::vector<int64_t>{counts.launches,
                                counts.waits + emulation::stream_waits + emulation::device_waits,
                                emulation::device_waits, counts.unsafe_frees};
  });
  library.def("set_capturing", [](bool capturing) { emulation::capturing = capturing; });
  library.def("is_capturing", [] { return emulation::capturing; });
}

}  // namespace stand_in
