// The bags of all features form one range of work, which threads split by entries times columns.
#include <sparseloom/core/parallel.h>
#include <sparseloom/embedding/cpu/rows.h>
#include <sparseloom/embedding/lookup_kernel.h>

#include <atomic>
#include <ranges>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

template <typename Id>
Fault resolve(const Id* ids, const ResolveArgs args) {
  int64_t* __restrict rows = args.rows;
  if (args.mode != IdMode::Checked) {
    for (int64_t i = 0; i < args.entries; ++i) {
      const int64_t row = args.mode == IdMode::Hashed ? args.hashed_row(ids[i]) : kUnknownRow;
      rows[i] = args.is_padding(ids[i]) ? kNoRow : row;
    }
    return {};
  }
  int64_t outside = 0;
  for (int64_t i = 0; i < args.entries; ++i) {
    outside += args.is_outside(ids[i]);
    if (rows != nullptr) {
      rows[i] = args.is_padding(ids[i]) ? kNoRow : ids[i];
    }
  }
  for (int64_t i = 0; outside > 0 && i < args.entries; ++i) {
    if (args.is_outside(ids[i])) {
      return {Fault::Kind::OutOfRange, i, ids[i], args.table_rows};
    }
  }
  return {};
}

/// Calls `body(job, first_bag, last_bag)` for pieces that cover all bags of all jobs.
template <typename Job, typename Body>
void for_each_piece(std::span<const Job> jobs, const Body& body) {
  const auto work_before = [](const Job& job, int64_t bag) {
    return (job.bags.begin(bag) + bag) * job.dim;
  };
  int64_t total = 0;
  for (const Job& job : jobs) {
    total += work_before(job, job.bags.count);
  }
  parallel_for_pieces(total, kGrainSize, 1, [&](int64_t begin, int64_t end) {
    for (const Job& job : jobs) {
      const auto first_bag_from = [&](int64_t work) {
        const auto bags = std::views::iota(int64_t{0}, job.bags.count);
        const auto is_before = [&](int64_t bag) { return work_before(job, bag) < work; };
        return static_cast<int64_t>(std::ranges::partition_point(bags, is_before) - bags.begin());
      };
      const int64_t work = work_before(job, job.bags.count);
      if (begin < work && end > 0) {
        body(job, first_bag_from(begin), first_bag_from(end));
      }
      begin -= work;
      end -= work;
    }
  });
}

/// Gives the row of one entry after another, and requests later ones from memory.
template <typename T, typename Width>
class RowReader {
 public:
  RowReader(const LookupJob& job, Width dim)
      : table_(static_cast<const T*>(job.table)),
        rows_(job.bags.rows),
        lookaheads_(rows_ahead<T>(dim)),
        last_entry_(job.bags.entries - 1),
        dim_(dim) {}

  /// Calls `use(row)`, and returns whether the entry has a row at all.
  template <typename Use>
  C10_ALWAYS_INLINE bool read(int64_t entry, const Use& use) const {
    prefetch_ahead(rows_ + entry);
    for (const int64_t ahead : lookaheads_) {
      const int64_t later = rows_[std::min(entry + ahead, last_entry_)];
      prefetch(table_ + std::max<int64_t>(later, 0) * dim_, dim_);
    }
    const int64_t row = rows_[entry];
    if (row >= 0) {
      use(table_ + row * dim_);
    }
    return row >= 0;
  }

 private:
  const T* table_;
  const int64_t* rows_;
  std::array<int64_t, 2> lookaheads_;
  int64_t last_entry_;
  Width dim_;
};

template <typename T, typename Width>
C10_NOINLINE void gather(const LookupJob& job, Width dim, int64_t first, int64_t last) {
  const RowReader<T, Width> reader(job, dim);
  Math<T>* out = static_cast<Math<T>*>(job.out) + first * dim;
  for (int64_t entry = first; entry < last; ++entry, out += dim) {
    prefetch_ahead(out);
    if (!reader.read(entry, [=](const T* row) { widen_row(row, dim, out); })) {
      std::fill_n(out, int64_t{dim}, 0);
    }
  }
}

/// Sums `vectors` vectors of each row from `column` on, in registers.
template <int vectors, typename T, typename Rows>
C10_ALWAYS_INLINE void sum_columns(const Rows& rows, int64_t column, Math<T>* out) {
  Vec<T> sums[vectors];
#pragma GCC unroll 8
  for (int i = 0; i < vectors; ++i) {
    sums[i] = Vec<T>(0);
  }
  rows([&](const T* row, Math<T> weight) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < vectors; ++i) {
      sums[i] =
          at::vec::fmadd(Vec<T>(weight), sparseloom::load(row + column + i * kLanes<T>), sums[i]);
    }
  });
#pragma GCC unroll 8
  for (int i = 0; i < vectors; ++i) {
    prefetch_ahead(out + column + i * kLanes<T>);
    store(out + column + i * kLanes<T>, sums[i]);
  }
}

/// The weighted sum of the rows that `rows(add)` passes to `add(row, weight)`. A wide row takes
/// several passes.
template <typename T, typename Rows>
C10_ALWAYS_INLINE void sum_rows(const Rows& rows, int64_t dim, Math<T>* out) {
  int64_t column = 0;
  for (; dim - column >= 8 * kLanes<T>; column += 8 * kLanes<T>) {
    sum_columns<8, T>(rows, column, out);
  }
  if (dim - column >= 4 * kLanes<T>) {
    sum_columns<4, T>(rows, column, out);
    column += 4 * kLanes<T>;
  }
  if (dim - column >= 2 * kLanes<T>) {
    sum_columns<2, T>(rows, column, out);
    column += 2 * kLanes<T>;
  }
  if (dim - column >= kLanes<T>) {
    sum_columns<1, T>(rows, column, out);
    column += kLanes<T>;
  }
  for (; column < dim; ++column) {
    Math<T> sum = 0;
    rows([&](const T* row, Math<T> weight) { sum += weight * static_cast<Math<T>>(row[column]); });
    out[column] = sum;
  }
}

template <typename M>
C10_ALWAYS_INLINE void divide_row(M* row, int64_t dim, M divisor) {
  if (divisor != 1) {
    for (int64_t column = 0; column < dim; ++column) {
      row[column] = divisor == 0 ? 0 : row[column] / divisor;
    }
  }
}

template <typename T, typename Width>
C10_NOINLINE void pool(const LookupJob& job, Width dim, int64_t first, int64_t last) {
  using M = Math<T>;
  const RowReader<T, Width> reader(job, dim);
  const BagsView bags = job.bags;
  M* out = static_cast<M*>(job.out) + first * dim;
  for (int64_t bag = first; bag < last; ++bag, out += dim) {
    const auto sum_with = [&](const auto& weight_of) __attribute__((always_inline)) {
      const auto rows = [&](const auto& add) __attribute__((always_inline)) {
        for (int64_t entry = bags.offsets[bag], end = bags.offsets[bag + 1]; entry < end; ++entry) {
          reader.read(entry, [&](const T* row)
                                 __attribute__((always_inline)) { add(row, weight_of(entry)); });
        }
      };
      sum_rows<T>(rows, dim, out);
    };
    if (!std::is_integral_v<Width> && bags.weights == nullptr) {
      sum_with([](int64_t /*entry*/) { return M(1); });
    } else {
      sum_with([&](int64_t entry) { return bags.weight<M>(entry); });
    }
    divide_row(out, dim, bags.divisor<M>(bag, job.combiner));
  }
}

/// Whether all are within `limit`, which NaN is not.
template <typename M>
bool are_within(const M* values, int64_t count, M limit) {
  at::vec::int_same_size_t<M> outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    outside |= !(std::abs(values[i]) <= limit);
  }
  return outside == 0;
}

/// Copies rows that lie `stride` apart, and returns whether all their elements are within `limit`.
template <typename M>
bool copy_within(const M* source, int64_t stride, int64_t rows, int64_t dim, M limit, M* out) {
  Vec<M> within = Vec<M>(0) == Vec<M>(0);
  bool tails_are_within = true;
  for (int64_t row = 0; row < rows; ++row, source += stride, out += dim) {
    int64_t column = 0;
    for (; column + kLanes<M> <= dim; column += kLanes<M>) {
      prefetch_ahead(source + column);
      prefetch_ahead(out + column);
      const Vec<M> values = load(source + column);
      within = within & (values.abs() <= Vec<M>(limit));
      store(out + column, values);
    }
    for (; column < dim; ++column) {
      out[column] = source[column];
      tails_are_within &= std::abs(source[column]) <= limit;
    }
  }
  return tails_are_within && (within & Vec<M>(1)).zero_mask() == 0;
}

/// Returns whether a gradient overflowed.
template <typename M>
bool collect(const CollectJob job, int64_t first, int64_t last) {
  constexpr int64_t kBagsPerCheck = 32;
  const auto out_of = [&](int64_t bag) { return static_cast<M*>(job.out) + bag * job.dim; };
  const M limit = job.limit<M>();
  bool overflow = false;
  for (int64_t start = first; start < last; start += kBagsPerCheck) {
    const int64_t stop = std::min(start + kBagsPerCheck, last);
    const M* upstream = static_cast<const M*>(job.upstream) + start * job.stride;
    const int64_t size = (stop - start) * job.dim;
    if (job.upstream == job.out) {
      prefetch(upstream + size, size);
    }
    const bool is_moderate =
        job.upstream == job.out ? are_within(upstream, size, limit)
        : job.stride == job.dim
            ? copy_within(upstream, 0, 1, size, limit, out_of(start))
            : copy_within(upstream, job.stride, stop - start, job.dim, limit, out_of(start));
    if (job.bags.offsets != nullptr && job.combiner != Combiner::Sum) {
      for (int64_t bag = start; bag < stop; ++bag) {
        divide_row(out_of(bag), job.dim, job.bags.divisor<M>(bag, job.combiner));
      }
    }
    if (is_moderate && job.bags.weights == nullptr) {
      continue;  // Without weights, no divisor is between 0 and 1.
    }
    for (int64_t bag = start; bag < stop; ++bag) {
      const M weight = job.bags.largest_weight<M>(bag);
      if (weight == 0 || !std::isfinite(weight) ||
          !are_within(out_of(bag), job.dim, limit / std::max<M>(weight, 1))) {
        overflow |= weight != 0;
        std::fill_n(out_of(bag), job.dim, 0);
      }
    }
  }
  return overflow;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const ResolveArgs& args) {
  *args.fault = args.ids.is_64_bit ? resolve(static_cast<const int64_t*>(args.ids.data), args)
                                   : resolve(static_cast<const int32_t*>(args.ids.data), args);
}

template <>
void run_cpu<kIsa>(const LookupArgs& args) {
  for_each_piece(args.jobs, [](const LookupJob& job, int64_t first, int64_t last) {
    dispatch_floating(job.dtype, [&]<typename T>() {
      with_width<T>(job.dim, [&](auto dim) {
        job.bags.offsets == nullptr ? gather<T>(job, dim, first, last)
                                    : pool<T>(job, dim, first, last);
      });
    });
  });
}

template <>
void run_cpu<kIsa>(const CollectArgs& args) {
  for_each_piece(args.jobs, [&](const CollectJob& job, int64_t first, int64_t last) {
    dispatch_math(job.dtype, [&]<typename M>() {
      if (collect<M>(job, first, last)) {
        std::atomic_ref(*args.overflow) = true;
      }
    });
  });
}

}  // namespace sparseloom
