// From ids to rows, and from rows to activations.
#include "csrc/embedding/lookup/cpu/pieces.h"
#include "csrc/embedding/lookup/cpu/rows.h"
#include "csrc/embedding/lookup/lookup_kernel.h"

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

/// Gives the row of one entry after another, and requests later ones from memory.
template <typename T, typename Width>
class RowReader {
 public:
  RowReader(const LookupJob& job, Width dim)
      : table_(static_cast<const T*>(job.table)),
        rows_(job.bags.rows),
        lookahead_(rows_ahead<T>(dim)),
        last_entry_(job.bags.entries - 1),
        dim_(dim) {}

  int64_t far() const { return lookahead_.far; }

  /// Calls `use(row)`, and returns whether the entry has a row at all.
  template <typename Use>
  C10_ALWAYS_INLINE bool read(int64_t entry, const Use& use) const {
    prefetch_ahead(rows_ + entry);
    prefetch_far(row_to_request(entry + lookahead_.far), dim_);
    prefetch_row<Into::L2>(row_to_request(entry + lookahead_.near), dim_);
    const int64_t row = rows_[entry];
    if (row >= 0) {
      use(table_ + row * dim_);
    }
    return row >= 0;
  }

 private:
  C10_ALWAYS_INLINE const T* row_to_request(int64_t entry) const {
    return table_ + std::max<int64_t>(rows_[std::min(entry, last_entry_)], 0) * dim_;
  }

  const T* table_;
  const int64_t* rows_;
  Lookahead lookahead_;
  int64_t last_entry_;
  Width dim_;
};

template <typename T, typename Width>
C10_NOINLINE void gather(const LookupJob& job, Width dim, int64_t first, int64_t last) {
  const RowReader<T, Width> reader(job, dim);
  auto* outputs = static_cast<Math<T>*>(job.out);
  for (int64_t entry = first; entry < last; ++entry) {
    Math<T>* out = outputs + entry * dim;
    prefetch_row<Into::L2>(out + reader.far() * dim, dim);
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
  for_rest_of_row<T>(column, dim, [&](int64_t first, auto count) __attribute__((always_inline)) {
    Few<Math<T>, count> sums{};
    rows([&](const T* row, Math<T> weight) __attribute__((always_inline)) {
      sums += weight * load_few<decltype(count)::value>(row + first);
    });
    store_few(out + first, sums);
  });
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

}  // namespace sparseloom
