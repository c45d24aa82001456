// What kernels of both devices see of a table, and of the rows that a feature reads in it.
#pragma once

#include <sparseloom/combiner.h>
#include <sparseloom/optimizers/common.h>

#include <cmath>

#include "csrc/core/kernel.h"

namespace sparseloom {

constexpr int64_t kNoRow = -1;       // padding, which is left out of its bag
constexpr int64_t kUnknownRow = -2;  // an id that a dynamic table lacks: a row of zeros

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

struct TableView {
  Dtype dtype;
  void* weights;                  // [table_rows, dim]
  void* slots[optim::kMaxSlots];  // the same shape or [table_rows], of the math type
  const double* learning_rate;
  int64_t* step;
  uint64_t seed;
  int64_t first_row = 0;  // of a shard in its whole table, so that rounding ignores the sharding
};

}  // namespace sparseloom
