// Device memory is one file that is mapped twice. The mapping whose addresses tensors hold is open
// only while an emulated kernel runs.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <map>
#include <mutex>
#include <set>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr size_t kBytes = size_t{1} << 36;
/// Smaller blocks are filled with garbage, and larger ones go back to the system.
constexpr size_t kLargeBlock = size_t{1} << 20;

struct Block {
  size_t bytes;
  c10::StreamId stream;
  std::set<c10::StreamId> used_on;
  std::set<c10::StreamId> recorded_on;
};

struct Memory {
  Memory() {
    const int file = memfd_create("stand-in", MFD_CLOEXEC);
    TORCH_CHECK(ftruncate(file, kBytes) == 0);
    device = static_cast<char*>(mmap(nullptr, kBytes, PROT_NONE, MAP_SHARED, file, 0));
    host = static_cast<char*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }

  Block* block_at(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const auto after = live.upper_bound(byte);
    if (after == live.begin()) {
      return nullptr;
    }
    auto& [start, block] = *std::prev(after);
    return byte < start + block.bytes ? &block : nullptr;
  }

  const pid_t process = getpid();
  char* device;
  char* host;
  size_t used = 0;
  std::map<const char*, Block> live;
  std::map<size_t, std::vector<char*>> idle;
  std::map<const char*, size_t> pinned;
  std::recursive_mutex mutex;
};

/// A forked child gets its own. Neither is ever freed.
Memory& memory() {
  static auto* own = new Memory;
  return *(own = own->process == getpid() ? own : new Memory);
}

void free_block(void* address) {
  Memory& all = memory();
  const std::scoped_lock lock(all.mutex);
  auto* start = static_cast<char*>(address);
  if (auto node = all.live.extract(start)) {
    Block& block = node.mapped();
    block.recorded_on.insert(block.stream);
    counts.unsafe_frees += std::ranges::includes(block.recorded_on, block.used_on) ? 0 : 1;
    if (block.bytes > kLargeBlock) {
      madvise(host_view_of(start), block.bytes, MADV_REMOVE);
    }
    all.idle[block.bytes].push_back(start);
  }
}

struct DeviceAllocator final : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream on) override {
    record_stream(data.get(), on.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {kBytes - memory().used, kBytes};
  }

  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) {
      return {nullptr, kDevice};
    }
    Memory& all = memory();
    const std::scoped_lock lock(all.mutex);
    const size_t bytes = std::bit_ceil(std::max<size_t>(wanted, 512));
    std::vector<char*>& idle = all.idle[bytes];
    if (idle.empty()) {
      const size_t start = (all.used + bytes - 1) / bytes * bytes;
      TORCH_CHECK_WITH(OutOfMemoryError, start + bytes <= kBytes, "the stand-in is out of memory");
      idle.push_back(all.device + start);
      all.used = start + bytes;
    }
    char* start = idle.back();
    idle.pop_back();
    all.live[start] = {bytes, current_stream};
    std::memset(host_view_of(start), 0x7e, bytes > kLargeBlock ? 0 : bytes);
    return {start, start, free_block, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(host_view_of(to), host_view_of(from), bytes);
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* start = static_cast<char*>(c10::alloc_cpu(bytes + 1));
    const std::scoped_lock lock(memory().mutex);
    memory().pinned[start] = bytes + 1;
    const auto release = [](void* address) {
      const std::scoped_lock releasing(memory().mutex);
      memory().pinned.erase(static_cast<char*>(address));
      c10::free_cpu(address);
    };
    return {start, start, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(memory().mutex);
  return memory().pinned.contains(static_cast<const char*>(address));
}

void* host_view_of(const void* address) {
  return address == nullptr ? nullptr
                            : memory().host + (static_cast<const char*>(address) - memory().device);
}

void record_stream(const void* address, c10::StreamId stream) {
  const std::scoped_lock lock(memory().mutex);
  if (Block* block = memory().block_at(address)) {
    block->recorded_on.insert(stream);
  }
}

}  // namespace stand_in

c10::Allocator* emulation::allocator() { return stand_in::device_allocator(); }

void emulation::run_on_device(std::initializer_list<std::span<const std::byte>> parameters,
                              const std::function<void()>& work) {
  auto& all = stand_in::memory();
  const std::scoped_lock lock(all.mutex);
  ++stand_in::counts.launches;
  for (const std::span<const std::byte> bytes : parameters) {
    for (size_t at = 0; at + sizeof(void*) <= bytes.size(); at += sizeof(void*)) {
      const void* address = nullptr;
      std::memcpy(static_cast<void*>(&address), &bytes[at], sizeof(address));
      if (auto* block = all.block_at(address)) {
        block->used_on.insert(stand_in::current_stream);
      }
    }
  }
  mprotect(all.device, all.used, PROT_READ | PROT_WRITE);
  const std::shared_ptr<void> closing(nullptr,
                                      [&](void*) { mprotect(all.device, all.used, PROT_NONE); });
  work();
}
