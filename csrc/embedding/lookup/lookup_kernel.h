// From ids to activations, and from the activations' gradients to what an update needs.
#pragma once

#include "csrc/core/check_kernel.h"
#include <sparseloom/detail/random.h>
#include <sparseloom/combiner.h>

#include <cmath>
#include <limits>
#include <span>

namespace sparseloom {

constexpr int64_t kNoRow = -1;       // padding, which is left out of its bag
constexpr int64_t kUnknownRow = -2;  // an id that a dynamic table lacks: a row of zeros

enum class IdMode { Checked, Hashed, Dynamic };

/// Turns ids into rows. The ids of a dynamic table all become unknown, for its map to fill in.
struct ResolveArgs {
  Indices ids;  // [entries]
  int64_t entries;
  IdMode mode;
  int64_t table_rows;
  bool has_padding;
  int64_t padding_id;
  int64_t* rows;  // [entries]; on the CPU, null only checks the ids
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

/// The rows that one feature reads.
struct BagsView {
  const int64_t* rows;     // [entries]
  const int64_t* offsets;  // [count + 1], or null if each bag is one entry
  const void* weights;     // [entries] of the table's math type, or null; only with offsets
  int64_t count;
  int64_t entries;

  // The clamps keep a GPU in bounds when offsets have failed their check but the host goes on.
  SPARSELOOM_HOST_DEVICE int64_t begin(int64_t bag) const {
    return offsets == nullptr ? bag : (offsets[bag] < 0 ? 0 : offsets[bag]);
  }
  SPARSELOOM_HOST_DEVICE int64_t end(int64_t bag) const {
    return offsets == nullptr ? bag + 1 : (offsets[bag + 1] > entries ? entries : offsets[bag + 1]);
  }
  template <typename M>
  SPARSELOOM_HOST_DEVICE M weight(int64_t entry) const {
    return weights == nullptr ? M(1) : static_cast<const M*>(weights)[entry];
  }

  /// What the bag's weighted sum is divided by. Where it is zero, so is the result.
  template <typename M>
  SPARSELOOM_HOST_DEVICE M divisor(int64_t bag, Combiner combiner) const {
    if (combiner == Combiner::Sum || offsets == nullptr) {
      return 1;
    }
    const int64_t last = end(bag);
    int64_t present = 0;
    M total = 0;
    for (int64_t entry = begin(bag); entry < last; ++entry) {
      if (weights == nullptr) {
        present += rows[entry] != kNoRow;
      } else if (rows[entry] != kNoRow) {
        const M value = weight<M>(entry);
        total += combiner == Combiner::Mean ? value : value * value;
      }
    }
    total += static_cast<M>(present);
    return combiner == Combiner::Mean ? total : std::sqrt(total);
  }

  /// The largest magnitude among the bag's weights: 0 if it reads no row, NaN if one is NaN.
  template <typename M>
  SPARSELOOM_HOST_DEVICE M largest_weight(int64_t bag) const {
    M largest = 0;
    for (int64_t entry = begin(bag); entry < end(bag); ++entry) {
      const M value = rows[entry] == kNoRow ? 0 : std::abs(weight<M>(entry));
      largest = value > largest || std::isnan(value) ? value : largest;
    }
    return largest;
  }
};

/// The rows of a feature without offsets, each once. Only the CPU's kernels take this.
struct DistinctRows {
  int64_t limit;   // which every row is below
  int32_t* ranks;  // [entries], the position of each one's row in `rows`, or kNoRow
  int64_t* rows;   // [count]: those that are known, ascending, then one for each unknown entry
  const int64_t* entry_ids;  // [entries] of a dynamic table, else null
  int64_t* ids;              // [count], likewise
  int64_t count = 0;
  int64_t known = 0;
};

struct LookupJob {
  BagsView bags;
  Combiner combiner;
  Dtype dtype;
  const void* table;  // [table_rows, dim]
  int64_t table_rows;
  int64_t dim;
  void* out;                         // [bags, dim] of the math type
  DistinctRows* distinct = nullptr;  // to fill in, if not null

  bool is_ranked() const { return distinct != nullptr; }
};

struct LookupArgs {
  std::span<const LookupJob> jobs;  // in host memory
};

struct CollectJob {
  BagsView bags;
  Combiner combiner;
  Dtype dtype;           // Float32 or Float64
  const void* upstream;  // [bags, dim], with rows `stride` apart
  int64_t stride;
  int64_t dim;
  double room;  // the share of the largest number that one weighted row of `out` may reach
  void* out;    // [bags, dim]; on the CPU, may be `upstream`
  // Only on the CPU: with the ranks of `DistinctRows`, `out` gets a sum for each of those rows.
  const int32_t* ranks = nullptr;
  int64_t distinct_rows = 0;

  bool is_ranked() const { return ranks != nullptr; }

  template <typename M>
  SPARSELOOM_HOST_DEVICE M limit() const {
    return std::numeric_limits<M>::max() * static_cast<M>(room);
  }
};

/// Copies each bag's gradient, divided by the bag's divisor. Sets `overflow` if one that reaches a
/// row is NaN or too large. The copies are always finite, so that a factor of zero clears them.
struct CollectArgs {
  std::span<const CollectJob> jobs;  // in host memory
  bool* overflow;
};

}  // namespace sparseloom
