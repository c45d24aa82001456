// Kernels that sum the gradients of each row of a table, in the order in which they were collected.
#pragma once

#include <sparseloom/optim.h>

#include <span>

#include "csrc/core/check_kernel.h"
#include "csrc/core/scratch.h"
#include "csrc/embedding/table/views.h"

namespace sparseloom {

/// One feature of one backward pass. An entry gives its row its weight times its bag's gradient.
struct GradientSource {
  BagsView bags;
  const void* values;  // [bags, dim] of the math type
};

/// The entries that share a row, as the CPU finds them. Entries are numbered across the sources.
/// The groups that may have several entries come first, and then those with one, in its order.
/// If each entry is known to be a group already, only `count` and `rows` are set.
struct Groups {
  static constexpr int32_t kAlone = -2;

  int64_t count = 0;
  int64_t repeated = 0;       // how many groups are of the first kind
  int64_t repeat_count = 0;   // and how many entries they have
  Scratch<int64_t> rows;      // [count]; null until the groups are found
  Scratch<int32_t> repeats;   // [repeat_count], the entries of the first kind, in order
  Scratch<int32_t> singles;   // [count - repeated], those of the second
  Scratch<int32_t> group_of;  // [entries]; kAlone for the singles, or kNoRow
  Scratch<int32_t> bag_of;    // [entries]
};

/// For the CPU only, on the calling thread. Reads only the sources' rows and offsets.
struct GroupArgs {
  std::span<const GradientSource> sources;
  Groups* groups;
  int64_t table_rows = 0;        // which every row is below, or 0 if that is not known
  int64_t gradient_bytes = 0;    // of one bag, if the sources' values are there to be prefetched
  const int64_t* ids = nullptr;  // [entries], to stand in for rows that are not known
};

struct TableGradient {
  std::span<const GradientSource> sources;  // in host memory
  int64_t table_rows;
  int64_t dim;
  const Groups* groups;  // of these sources, if a CPU has made them ahead; else null

  int64_t entries() const {
    int64_t total = 0;
    for (const GradientSource& source : sources) {
      total += source.bags.entries;
    }
    return total;
  }

  /// Whether each bag is one entry with a row of its own, as far as their order shows. CPU only.
  bool is_merged() const {
    const BagsView bags = sources.size() == 1 ? sources[0].bags : BagsView{};
    if (bags.entries == 0 || bags.offsets != nullptr || bags.weights != nullptr) {
      return false;
    }
    int64_t descents = bags.rows[0] < 0;
    for (int64_t i = 1; i < bags.entries; ++i) {
      descents += bags.rows[i] <= bags.rows[i - 1];
    }
    return descents == 0;
  }
};

struct UpdateJob {
  TableGradient gradient;
  TableView table;
  const optim::Optimizer* optimizer;  // in host memory
};

/// Advances each table's step, and runs its optimizer once on every row that has an entry.
struct UpdateArgs {
  std::span<const UpdateJob> jobs;  // in host memory
  int threads;
};

/// Writes the sums out instead. On CUDA, the outputs past `count` are zeroed.
struct RowSumsArgs {
  TableGradient gradient;
  Dtype dtype;       // Float32 or Float64
  int64_t capacity;  // the smaller of the entries and the table's rows
  int64_t* rows;     // [capacity]
  void* sums;        // [capacity, dim]
  int64_t* count;
};

}  // namespace sparseloom
