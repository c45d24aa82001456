// Each distinct row's gradient is summed in registers and applied at once, while the rows that come
// next are on their way from memory. Threads take whole tables if there are enough, else rows.
#include <sparseloom/core/parallel.h>
#include <sparseloom/embedding/cpu/rows.h>
#include <sparseloom/embedding/update_kernel.h>
#include <sparseloom/embedding/update_math.h>

#include <vector>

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
namespace {

/// How many rows ahead the weights and slots are requested from memory.
constexpr int64_t kLookahead = 8;

template <typename M>
C10_NOINLINE void sum_group(const TableGradient& gradient, const Groups& groups, int64_t group,
                            M* out) {
  const Groups::Use* first = &groups.uses[groups.starts[group]];
  const Groups::Use* last = groups.uses.get() + groups.starts[group + 1];
  const GradientSource* sources = gradient.sources.data();
  const int64_t dim = gradient.dim;
  const auto rows = [=](const auto& add) __attribute__((always_inline)) {
    for (const Groups::Use* use = first; use != last; ++use) {
      const GradientSource& source = sources[use->source];
      add(static_cast<const M*>(source.values) + use->bag * dim, source.bags.weight<M>(use->entry));
    }
  };
  sum_rows<M>(rows, dim, out);
}

/// Lets an update treat a row of a 16-bit table as float32.
class NarrowRows {
 public:
  NarrowRows(const TableView& table, int64_t dim) : table_(table), dim_(dim), wide_(dim) {}

  float* read(int64_t row) {
    if (table_.dtype == Dtype::BFloat16) {
      widen_row(stored<c10::BFloat16>(row), dim_, wide_.data());
    } else {
      widen_row(stored<c10::Half>(row), dim_, wide_.data());
    }
    return wide_.data();
  }

  void write_back(int64_t row) {
    if (table_.dtype == Dtype::BFloat16) {
      write_rounded<c10::BFloat16, round_for_bfloat16>(row);
    } else {
      write_rounded<c10::Half, round_for_float16>(row);
    }
  }

 private:
  template <typename T>
  T* stored(int64_t row) const {
    return static_cast<T*>(table_.weights) + row * dim_;
  }

  template <typename T, auto round>
  void write_rounded(int64_t row) {
    const uint32_t key = rounding_key(table_.seed, *table_.step, row);
    float* wide = wide_.data();
    for (int32_t column = 0; column < static_cast<int32_t>(dim_); ++column) {
      wide[column] = round(wide[column], random_bits_32(key, column));
    }
    int64_t column = 0;
    for (; column + kLanes<T> <= dim_; column += kLanes<T>) {
      store(stored<T>(row) + column, load(wide + column));
    }
    std::copy(wide + column, wide + dim_, stored<T>(row) + column);
  }

  const TableView& table_;
  int64_t dim_;
  std::vector<float> wide_;
};

template <typename Optimizer, typename M>
class RowUpdate {
 public:
  static constexpr bool kRowwise = optim::kIsRowwise<Optimizer>;

  RowUpdate(const Optimizer& optimizer, const TableView& table, int64_t dim)
      : vector_(optimizer, *table.learning_rate, *table.step),
        scalar_(optimizer, *table.learning_rate, *table.step),
        table_(table),
        dim_(dim) {}

  C10_ALWAYS_INLINE void prefetch_slots(int64_t row) const {
    for (int i = 0; i < Optimizer::kSlots; ++i) {
      prefetch(slot(i, row), kRowwise ? 1 : dim_);
    }
  }

  C10_ALWAYS_INLINE void operator()(int64_t row, M* weights, const M* sum) const {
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
      store(weights + column, vector_(load(weights + column), load(sum + column), slots));
      for (int i = 0; i < kElementSlots; ++i) {
        store(slot(i, row) + column, slots[i]);
      }
    }
    for (; column < dim_; ++column) {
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

 private:
  static constexpr int kElementSlots = kRowwise ? 0 : Optimizer::kSlots;

  M* slot(int i, int64_t row) const {
    return static_cast<M*>(table_.slots[i]) + (kRowwise ? row : row * dim_);
  }

  C10_ALWAYS_INLINE M mean_square(const M* weights, const M* sum) const {
    Vec<M> squares(0);
    int64_t column = 0;
    for (; column + kLanes<M> <= dim_; column += kLanes<M>) {
      const Vec<M> gradient = vector_.gradient(load(weights + column), load(sum + column));
      squares = at::vec::fmadd(gradient, gradient, squares);
    }
    M total = sum_lanes(squares);
    for (; column < dim_; ++column) {
      const M gradient = scalar_.gradient(weights[column], sum[column]);
      total += gradient * gradient;
    }
    return total / static_cast<M>(dim_);
  }

  ElementUpdate<Optimizer, Vec<M>> vector_;
  ElementUpdate<Optimizer, M> scalar_;
  TableView table_;
  int64_t dim_;
};

template <typename M, typename Optimizer>
void update_groups(const UpdateJob& job, const Optimizer& optimizer, const Groups& groups,
                   int64_t first, int64_t last) {
  const int64_t dim = job.gradient.dim;
  const RowUpdate<Optimizer, M> update(optimizer, job.table, dim);
  const bool is_narrow = job.table.dtype == Dtype::BFloat16 || job.table.dtype == Dtype::Float16;
  const int64_t row_bytes = dim * (is_narrow ? 2 : static_cast<int64_t>(sizeof(M)));
  NarrowRows narrow(job.table, dim);
  std::vector<M> sum(dim);
  for (int64_t group = first; group < last; ++group) {
    const int64_t ahead = groups.rows[std::min(group + kLookahead, last - 1)];
    prefetch(static_cast<const char*>(job.table.weights) + ahead * row_bytes, row_bytes);
    update.prefetch_slots(ahead);

    sum_group(job.gradient, groups, group, sum.data());
    const int64_t row = groups.rows[group];
    M* weights = nullptr;
    if constexpr (std::is_same_v<M, float>) {
      weights = is_narrow ? narrow.read(row) : nullptr;
    }
    update(row, weights != nullptr ? weights : static_cast<M*>(job.table.weights) + row * dim,
           sum.data());
    if (is_narrow) {
      narrow.write_back(row);
    }
  }
}

void for_ranges_of(const Groups& groups, int64_t dim, RangeBody body) {
  parallel_for_rows({groups.starts.get(), false}, groups.count, dim, body);
}

void update_table(const UpdateJob& job, const Groups& groups) {
  ++*job.table.step;
  for_ranges_of(groups, job.gradient.dim, [&](int64_t first, int64_t last) {
    dispatch_math(job.table.dtype, [&]<typename M>() {
      std::visit([&](const auto& chosen) { update_groups<M>(job, chosen, groups, first, last); },
                 *job.optimizer);
    });
  });
}

const Groups& groups_of(const TableGradient& gradient, Groups& storage) {
  if (gradient.groups != nullptr) {
    return *gradient.groups;
  }
  if (!storage.starts) {
    run_cpu<kIsa>(GroupArgs{gradient.sources, &storage});
  }
  return storage;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const UpdateArgs& args) {
  const auto tables = std::ssize(args.jobs);
  std::vector<int64_t> work_before{0};
  int64_t largest = 0;
  for (const UpdateJob& job : args.jobs) {
    const int64_t work = job.gradient.entries() * job.gradient.dim;
    work_before.push_back(work_before.back() + work);
    largest = std::max(largest, work);
  }
  const bool threads_take_tables = largest * args.threads <= work_before.back();

  std::vector<Groups> groups(tables);
  parallel_for_rows({work_before.data(), true}, tables, 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const Groups& ready = groups_of(args.jobs[i].gradient, groups[i]);
      if (threads_take_tables) {
        update_table(args.jobs[i], ready);
        groups[i] = {};  // The next table reuses this memory while it is still in the cache.
      }
    }
  });
  for (int64_t i = 0; i < tables && !threads_take_tables; ++i) {
    update_table(args.jobs[i], groups_of(args.jobs[i].gradient, groups[i]));
  }
}

template <>
void run_cpu<kIsa>(const RowSumsArgs& args) {
  Groups storage;
  const Groups& groups = groups_of(args.gradient, storage);
  const int64_t dim = args.gradient.dim;
  *args.count = groups.count;
  std::copy_n(groups.rows.get(), groups.count, args.rows);
  for_ranges_of(groups, dim, [&](int64_t first, int64_t last) {
    dispatch_math(args.dtype, [&]<typename M>() {
      for (int64_t group = first; group < last; ++group) {
        sum_group(args.gradient, groups, group, static_cast<M*>(args.sums) + group * dim);
      }
    });
  });
}

template <>
void run_cpu<kIsa>(const CheckFiniteArgs& args) {
  *args.fault = args.holds() ? Fault{} : Fault{Fault::Kind::NotFinite};
}

}  // namespace sparseloom
