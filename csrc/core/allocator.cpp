#include "csrc/core/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sparseloom/runtime.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "csrc/core/huge_pages.h"
#include "csrc/core/kernel.h"
#include "csrc/core/scratch.h"

namespace sparseloom {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kHugePage = size_t{2} << 20;
/// Below this, malloc already reuses memory.
constexpr size_t kSmallestBlock = size_t{64} << 10;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestBlock = 0;  // Reuse and rounding up would hide faults.
#else
constexpr size_t kLargestBlock = size_t{1} << 60;
#endif
constexpr size_t kMostIdleBytes = size_t{256} << 20;
/// An idle block is released once this many requests have passed it over.
constexpr uint64_t kPatience = 4096;

/// Eight sizes to each doubling, so that results of nearly equal size share blocks.
size_t block_size(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

/// Arrays that start at the same place in their pages, such as a table and its slots, would have
/// each row in the same sets of the cache. So those in huge pages start at different places.
size_t stagger(uint64_t turn) {
  constexpr size_t kStep = 1280;  // visits every multiple of 256, and keeps successive ones apart
  return turn * kStep % kPage;
}

class ResultAllocator final : public c10::Allocator {
 public:
  /// Never destroyed, since tensors may outlive static objects.
  static ResultAllocator& instance() {
    static auto* const allocator = new ResultAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data =
        bytes < kSmallestBlock || bytes > kLargestBlock ? nullptr : take(block_size(bytes));
    if (data == nullptr) {
      return c10::GetCPUAllocator()->allocate(bytes);  // It also words the lack of memory.
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, at::kCPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void free_idle_blocks() {
    const std::lock_guard lock(mutex_);
    // `free` alone keeps the pages of a block that came from the middle of malloc's heap.
    for (const Block& block : idle_) {
      void* start = block.data;
      size_t size = block.size;
      std::align(kPage, kPage, start, size);
      madvise(start, size / kPage * kPage, MADV_DONTNEED);
    }
    trim(0);
  }

 private:
  struct Block {
    void* data;
    size_t offset;   // of what is handed out
    size_t size;     // of that
    uint64_t since;  // when it fell idle, in requests
  };

  ResultAllocator() {
    // A DataLoader may fork while another thread is in here.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t size) {
    const std::lock_guard lock(mutex_);
    ++requests_;
    // The latest block is the likeliest to be in the cache still.
    const auto found = std::ranges::find(idle_, size, &Block::size);
    Block block{.size = size};
    if (found != idle_.end()) {
      block = *found;
      idle_bytes_ -= size;
      idle_.erase(found);
    } else {
      trim(kMostIdleBytes - std::min(size, kMostIdleBytes));
      block.offset = size >= kHugePage ? stagger(staggered_++) : 0;
      block.data = new_block(block.offset + size);
    }
    if (block.data == nullptr) {
      trim(0);
      return nullptr;
    }
    void* start = static_cast<char*>(block.data) + block.offset;
    in_use_.emplace(start, block);
    return start;
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    instance().keep(data);
  }

  void keep(void* data) {
    const std::lock_guard lock(mutex_);
    Block block = in_use_.extract(data).mapped();
    block.since = requests_;
    idle_.push_front(block);
    idle_bytes_ += block.size;
    trim(kMostIdleBytes);
  }

  void trim(size_t most_bytes) {
    while (!idle_.empty() &&
           (idle_bytes_ > most_bytes || requests_ - idle_.back().since > kPatience)) {
      std::free(idle_.back().data);
      idle_bytes_ -= idle_.back().size;
      idle_.pop_back();
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, Block> in_use_;
  std::deque<Block> idle_;  // the latest first
  size_t idle_bytes_ = 0;
  uint64_t requests_ = 0;
  uint64_t staggered_ = 0;
};

}  // namespace

void* new_block(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // A refusal only costs speed.
  }
#endif
  return data;
}

c10::Allocator* result_allocator() { return &ResultAllocator::instance(); }

void empty_cache() { ResultAllocator::instance().free_idle_blocks(); }

void move_bytes(void* target, void* source, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    char* from = static_cast<char*>(source) + done;
    const size_t size =
        std::min(kHugePage - reinterpret_cast<uintptr_t>(from) % kHugePage, bytes - done);
    std::memcpy(static_cast<char*>(target) + done, from, size);
    if (size == kHugePage) {
      madvise(from, size, MADV_DONTNEED);
    }
    done += size;
  }
}

std::shared_ptr<void> scratch_bytes(size_t bytes) {
  const auto memory = std::make_shared<c10::DataPtr>(result_allocator()->allocate(bytes));
  return {memory, memory->get()};
}

}  // namespace sparseloom
