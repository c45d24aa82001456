// Stands in for torch's header.
#pragma once

#include <c10/core/CPUAllocator.h>

namespace emulation {
c10::Allocator* allocator();
}

namespace c10::cuda::CUDACachingAllocator {

inline Allocator* get() { return emulation::allocator(); }

}  // namespace c10::cuda::CUDACachingAllocator
