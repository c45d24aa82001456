// From ids to activations.
#pragma once

#include <sparseloom/detail/random.h>

#include <span>

#include "csrc/core/check_kernel.h"
#include "csrc/embedding/table/views.h"

namespace sparseloom {

enum class IdMode { Checked, Hashed, Dynamic };

/// On the CPU, turns ids into rows. The ids of a dynamic table all become unknown, for its map to
/// fill in.
struct ResolveArgs {
  Indices ids;  // [entries]
  int64_t entries;
  IdMode mode;
  int64_t table_rows;
  bool has_padding;
  int64_t padding_id;
  int64_t* rows;  // [entries]; null only checks the ids
  Fault* fault;

  SPARSELOOM_HOST_DEVICE bool is_padding(int64_t id) const {
    return has_padding & (id == padding_id);
  }
  SPARSELOOM_HOST_DEVICE bool is_outside(int64_t id) const {
    return (static_cast<uint64_t>(id) >= static_cast<uint64_t>(table_rows)) & !is_padding(id);
  }
  /// Saved tables depend on this function, so it must never change.
  SPARSELOOM_HOST_DEVICE int64_t hashed_row(int64_t id) const {
    return static_cast<int64_t>(random_bits(0, id) % static_cast<uint64_t>(table_rows));
  }
};

/// One feature: its ids are resolved, its offsets checked and copied, and its weights copied.
struct IntakeJob {
  ResolveArgs ids;
  CheckOffsetsArgs given_offsets;
  int64_t* offsets;           // or null
  const void* given_weights;  // [entries]
  void* weights;              // or null
  Dtype weight_dtype;         // Float32 or Float64
};

/// For a GPU only, where one launch takes in a whole batch.
struct IntakeArgs {
  std::span<const IntakeJob> jobs;  // in host memory
};

struct LookupJob {
  BagsView bags;
  Combiner combiner;
  Dtype dtype;
  const void* table;  // [table_rows, dim]
  int64_t table_rows;
  int64_t dim;
  void* out;  // [bags, dim] of the math type
};

struct LookupArgs {
  std::span<const LookupJob> jobs;  // in host memory
};

}  // namespace sparseloom
