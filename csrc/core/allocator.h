#pragma once

#include <c10/core/Allocator.h>

namespace sparseloom {

/// Host memory for kernels' results. Faulting in fresh pages costs more than most of our kernels,
/// so large blocks ask for huge pages, and freed ones are kept for the next step: at most 256 MiB
/// in all, and only while results of that size keep being asked for.
c10::Allocator* result_allocator();

/// Like `memcpy`, but gives the source's pages back as it goes, so that little is held twice.
void move_bytes(void* target, void* source, size_t bytes);

}  // namespace sparseloom
