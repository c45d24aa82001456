// Runs an optimizer over some rows, while those that come next are on their way from memory.
#pragma once

#include "csrc/embedding/lookup/cpu/rows.h"
#include "csrc/embedding/optimizers/update_math.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {

template <typename M>
struct optim::Ops<at::vec::Vectorized<M>> {
  using V = at::vec::Vectorized<M>;

  static V sqrt(V x) { return x.sqrt(); }
  // LibTorch need not export the vector library behind Vectorized::pow.
  C10_NOINLINE static V pow(V x, V exponent) {
    std::array<M, V::size()> bases{};
    std::array<M, V::size()> exponents{};
    x.store(bases.data());
    exponent.store(exponents.data());
    for (M& base : bases) {
      base = std::pow(base, exponents[0]);
    }
    return V::loadu(bases.data());
  }
  static V clamp(V x, V low, V high) { return at::vec::clamp(x, low, high); }
  static V divide_or_zero(V x, V y) { return (x / y) & (y != V(0)); }
};

inline namespace CPU_CAPABILITY {

/// Some distinct rows of a table, with their summed gradients.
template <typename M>
struct Run {
  int64_t count;
  const int64_t* rows;
  int64_t known_rows;  // how far `rows` and `weight_rows` may be read, which is at least `count`
  M* weights;
  const int64_t* weight_rows;  // `rows`, unless the weights are a widened copy
  const M* const* sums;
};

/// A constant `Width` also promises that the optimizer neither clips nor decays.
template <typename Optimizer, typename M, typename Width>
class RunUpdate {
 public:
  RunUpdate(const Optimizer& optimizer, const TableView& table, Width dim)
      : vector_(optimizer, *table.learning_rate, *table.step),
        scalar_(optimizer, *table.learning_rate, *table.step),
        dim_(dim) {
    for (int i = 0; i < Optimizer::kSlots; ++i) {
      slots_[i] = static_cast<M*>(table.slots[i]);
    }
  }

  C10_NOINLINE void operator()(const Run<M> run) const {
    const RunUpdate local = *this;  // Members would be read again after every store.
    const Lookahead lookahead = rows_ahead<M>(dim_ * (1 + kElementSlots));
    const int64_t last = run.known_rows - 1;
    int64_t next_row = run.rows[0];
    int64_t next_weight_row = run.weight_rows[0];
    for (int64_t i = 0; i < run.count; ++i) {
      // Read a turn early, since loads may wait until every earlier store knows its address.
      const int64_t row = std::exchange(next_row, run.rows[std::min(i + 1, last)]);
      const int64_t weight_row =
          std::exchange(next_weight_row, run.weight_rows[std::min(i + 1, last)]);
      local.request</*is_far=*/true>(run, std::min(i + lookahead.far, last));
      local.request</*is_far=*/false>(run, std::min(i + lookahead.near, last));
      prefetch_ahead(run.rows + i);
      prefetch_ahead(run.sums[i]);
      local.update_row(row, run.weights + weight_row * local.dim_, run.sums[i]);
    }
  }

 private:
  static constexpr bool kIsPlain = !std::is_integral_v<Width>;
  static constexpr bool kRowwise = optim::kIsRowwise<Optimizer>;
  static constexpr int kElementSlots = kRowwise ? 0 : Optimizer::kSlots;

  C10_ALWAYS_INLINE M* slot(int i, int64_t row) const {
    return slots_[i] + (kRowwise ? row : row * dim_);
  }

  template <bool is_far>
  C10_ALWAYS_INLINE void request(const Run<M>& run, int64_t position) const {
    const auto request_row = [this](const M* values) __attribute__((always_inline)) {
      if constexpr (is_far) {
        prefetch_far(values, dim_);
      } else {
        prefetch_row<Into::L1>(values, dim_);
      }
    };
    const int64_t row = run.rows[position];
    request_row(run.weights + run.weight_rows[position] * dim_);
    if constexpr (kRowwise) {
      prefetch<is_far ? Into::L2 : Into::L1>(slot(0, row));
    }
    for (int i = 0; i < kElementSlots; ++i) {
      request_row(slot(i, row));
    }
  }

  C10_ALWAYS_INLINE void update_row(int64_t row, M* weights, const M* sum) const {
    M row_state = 0;
    if constexpr (kRowwise) {
      row_state = scalar_.rule.start_row(mean_square(weights, sum), *slot(0, row));
    }
    int64_t column = 0;
    for (; column + kLanes<M> <= dim_; column += kLanes<M>) {
      Vec<M> slots[optim::kMaxSlots] = {Vec<M>(row_state)};
      for (int i = 0; i < kElementSlots; ++i) {
        slots[i] = load(slot(i, row) + column);
      }
      const Vec<M> weight = load(weights + column);
      store(weights + column, kIsPlain ? vector_.rule(weight, load(sum + column), slots)
                                       : vector_(weight, load(sum + column), slots));
      for (int i = 0; i < kElementSlots; ++i) {
        store(slot(i, row) + column, slots[i]);
      }
    }
    for (; !kIsPlain && column < dim_; ++column) {
      M slots[optim::kMaxSlots] = {row_state};
      for (int i = 0; i < kElementSlots; ++i) {
        slots[i] = slot(i, row)[column];
      }
      weights[column] = scalar_(weights[column], sum[column], slots);
      for (int i = 0; i < kElementSlots; ++i) {
        slot(i, row)[column] = slots[i];
      }
    }
  }

  C10_ALWAYS_INLINE M mean_square(const M* weights, const M* sum) const {
    Vec<M> squares(0);
    int64_t column = 0;
    for (; column + kLanes<M> <= dim_; column += kLanes<M>) {
      const Vec<M> gradient = kIsPlain
                                  ? load(sum + column)
                                  : vector_.gradient(load(weights + column), load(sum + column));
      squares = at::vec::fmadd(gradient, gradient, squares);
    }
    M total = sum_lanes(squares);
    for (; !kIsPlain && column < dim_; ++column) {
      const M gradient = scalar_.gradient(weights[column], sum[column]);
      total += gradient * gradient;
    }
    return total / static_cast<M>(dim_);
  }

  ElementUpdate<Optimizer, Vec<M>> vector_;
  ElementUpdate<Optimizer, M> scalar_;
  std::array<M*, optim::kMaxSlots> slots_{};
  Width dim_;
};

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
