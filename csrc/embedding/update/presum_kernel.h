#pragma once

#include <span>

#include "csrc/embedding/table/views.h"

namespace sparseloom {

/// The distinct rows come out in ascending order, followed by each entry whose row is unknown.
struct PresumJob {
  BagsView bags;  // of one entry each
  int64_t table_rows;
  Dtype dtype;           // Float32 or Float64
  const void* upstream;  // [entries, dim], with rows `stride` apart
  int64_t stride;
  int64_t dim;
  double room;  // the share of the largest number that one sum may reach
  int64_t* rows;
  void* sums;
  const int64_t* entry_ids;  // null, as the next two, unless the table is dynamic
  int64_t* ids;
  int64_t* sightings;  // zeros, or null
  int64_t count = 0;   // of the outputs
};

/// For the CPU only. Sets `overflow` if a sum is NaN or too large, and leaves zeros then.
struct PresumArgs {
  std::span<PresumJob> jobs;
  bool* overflow;
};

}  // namespace sparseloom
