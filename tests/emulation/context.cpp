// For the kernels' own tests, device memory is the heap.
#include "context.h"

#include <c10/cuda/CUDACachingAllocator.h>

c10::Allocator* emulation::allocator() { return c10::GetCPUAllocator(); }

void emulation::run_on_device(std::initializer_list<std::span<const std::byte>> /*parameters*/,
                              const std::function<void()>& work) {
  work();
}

void* sparseloom::testing::EmulatedContext::allocate(size_t bytes) {
  // As a float this is huge, and as an index far out of bounds.
  constexpr char kGarbage = 0x7e;
  return scratch_.emplace_back(bytes, kGarbage).data();
}
