// Torch's thread pool, behind a header light enough for kernels.
#pragma once

#include <c10/util/FunctionRef.h>

#include "csrc/core/kernel.h"

namespace sparseloom {

using RangeBody = c10::function_ref<void(int64_t begin, int64_t end)>;

/// About how many elements make it worth waking another thread.
constexpr int64_t kGrainSize = 32768;

/// Gives each thread one range of [0, count), where each item costs `cost` elements.
void parallel_for(int64_t count, int64_t cost, RangeBody body);

/// Cuts [0, count) at multiples of `multiple` into several ranges for each thread. Threads take
/// them as they get free, so one that wakes late, or shares its core, delays no other.
void parallel_for_pieces(int64_t count, int64_t multiple, int64_t cost, RangeBody body);

/// Gives each thread one range of whole rows. The ranges hold about equal numbers of entries,
/// since real row lengths are heavy-tailed. Each entry costs `cost` elements.
void parallel_for_rows(Indices crow, int64_t rows, int64_t cost, RangeBody body);

}  // namespace sparseloom
