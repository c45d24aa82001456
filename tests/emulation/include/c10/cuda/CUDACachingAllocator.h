// Stands in for torch's header.
#pragma once

#include <c10/core/CPUAllocator.h>

namespace c10::cuda::CUDACachingAllocator {

inline Allocator* get() { return GetCPUAllocator(); }

}  // namespace c10::cuda::CUDACachingAllocator
