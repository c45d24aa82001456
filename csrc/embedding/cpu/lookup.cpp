// The bags of all features form one range of work, which threads split by entries times columns.
#include <sparseloom/core/parallel.h>
#include <sparseloom/embedding/cpu/rows.h>
#include <sparseloom/embedding/lookup_kernel.h>

#include <atomic>
#include <ranges>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// How many entries ahead a row is requested from memory.
constexpr int64_t kLookahead = 24;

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
    const int64_t id = ids[i];
    outside += args.is_outside(id);
    rows[i] = args.is_padding(id) ? kNoRow : id;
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
  parallel_for(total, 1, [&](int64_t begin, int64_t end) {
    for (const Job& job : jobs) {
      const auto first_bag_from = [&](int64_t work) {
        const auto bags = std::views::iota(int64_t{0}, job.bags.count);
        const auto is_before = [&](int64_t bag) { return work_before(job, bag) < work; };
        return static_cast<int64_t>(std::ranges::partition_point(bags, is_before) - bags.begin());
      };
      body(job, first_bag_from(begin), first_bag_from(end));
      begin -= work_before(job, job.bags.count);
      end -= work_before(job, job.bags.count);
    }
  });
}

template <typename T>
C10_ALWAYS_INLINE void prefetch_ahead(const LookupJob& job, int64_t entry) {
  const int64_t row = job.bags.rows[std::min(entry + kLookahead, job.bags.entries - 1)];
  prefetch(static_cast<const T*>(job.table) + std::max<int64_t>(row, 0) * job.dim, job.dim);
}

template <typename T>
void gather(const LookupJob job, int64_t first, int64_t last) {
  for (int64_t entry = first; entry < last; ++entry) {
    prefetch_ahead<T>(job, entry);
    Math<T>* out = static_cast<Math<T>*>(job.out) + entry * job.dim;
    if (const int64_t row = job.bags.rows[entry]; row >= 0) {
      widen_row(static_cast<const T*>(job.table) + row * job.dim, job.dim, out);
    } else {
      std::fill_n(out, job.dim, 0);
    }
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

template <typename T>
void pool(const LookupJob job, int64_t first, int64_t last) {
  using M = Math<T>;
  const BagsView& bags = job.bags;
  for (int64_t bag = first; bag < last; ++bag) {
    const auto rows = [&](const auto& add) __attribute__((always_inline)) {
      for (int64_t entry = bags.offsets[bag], end = bags.offsets[bag + 1]; entry < end; ++entry) {
        prefetch_ahead<T>(job, entry);
        if (const int64_t row = bags.rows[entry]; row >= 0) {
          add(static_cast<const T*>(job.table) + row * job.dim, bags.weight<M>(entry));
        }
      }
    };
    M* out = static_cast<M*>(job.out) + bag * job.dim;
    sum_rows<T>(rows, job.dim, out);
    divide_row(out, job.dim, bags.divisor<M>(bag, job.combiner));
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

/// Returns whether a gradient overflowed.
template <typename M>
bool collect(const CollectJob job, int64_t first, int64_t last) {
  constexpr int64_t kBagsPerCheck = 32;
  const auto out_of = [&](int64_t bag) { return static_cast<M*>(job.out) + bag * job.dim; };
  const M limit = job.limit<M>();
  bool overflow = false;
  for (int64_t start = first; start < last; start += kBagsPerCheck) {
    const int64_t stop = std::min(start + kBagsPerCheck, last);
    for (int64_t bag = start; bag < stop; ++bag) {
      widen_row(static_cast<const M*>(job.upstream) + bag * job.stride, job.dim, out_of(bag));
      divide_row(out_of(bag), job.dim, job.bags.divisor<M>(bag, job.combiner));
    }
    if (job.bags.weights == nullptr && are_within(out_of(start), (stop - start) * job.dim, limit)) {
      continue;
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
      if (job.bags.offsets == nullptr) {
        gather<T>(job, first, last);
      } else {
        pool<T>(job, first, last);
      }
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
