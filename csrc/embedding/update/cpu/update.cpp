// The gradients of rows with several entries are summed first; the others are read where they lie.
// The optimizer then goes over the rows in short runs. Threads take whole tables if there are
// enough, else rows.
#include <numeric>
#include <vector>

#include "csrc/core/parallel.h"
#include "csrc/embedding/optimizers/update_math.h"
#include "csrc/embedding/update/cpu/run_update.h"
#include "csrc/embedding/update/cpu/sums.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {

inline namespace CPU_CAPABILITY {
namespace {

/// The gradients of one run fit in L1.
constexpr int64_t kRunElements = 4096;
/// Sums are made in slices that fit in L3, but in few, since each scans all repeats.
constexpr int64_t kSliceElements = int64_t{1} << 20;
constexpr int64_t kMostSlices = 16;

/// Updates a float32 copy of some rows of a 16-bit table, and rounds it back stochastically.
template <typename T, auto round>
void update_narrow(const TableView& table, int64_t dim, Run<float> run,
                   c10::function_ref<void(Run<float>)> update) {
  T* stored = static_cast<T*>(table.weights);
  std::vector<float> widened(run.count * dim);
  std::vector<int64_t> positions(run.count);
  std::iota(positions.begin(), positions.end(), 0);
  const auto [far, near] = rows_ahead<T>(dim);
  const auto row_to_request = [&](int64_t i) {
    return stored + run.rows[std::min(i, run.known_rows - 1)] * dim;
  };
  for (int64_t i = 0; i < run.count; ++i) {
    prefetch_far(row_to_request(i + far), dim);
    prefetch_row<Into::L2>(row_to_request(i + near), dim);
    widen_row(stored + run.rows[i] * dim, dim, &widened[i * dim]);
  }

  update({run.count, run.rows, run.count, widened.data(), positions.data(), run.sums});

  for (int64_t i = 0; i < run.count; ++i) {
    const uint32_t key = rounding_key(table.seed, *table.step, table.first_row + run.rows[i]);
    float* wide = &widened[i * dim];
    T* narrow = stored + run.rows[i] * dim;
    for (int32_t column = 0; column < static_cast<int32_t>(dim); ++column) {
      wide[column] = round(wide[column], random_bits_32(key, column));
    }
    int64_t column = 0;
    for (; column + kLanes<T> <= dim; column += kLanes<T>) {
      store(narrow + column, load(wide + column));
    }
    std::copy(wide + column, wide + dim, narrow + column);
  }
}

template <typename M>
void update_run(const UpdateJob& job, Run<M> run, c10::function_ref<void(Run<M>)> update) {
  if constexpr (std::is_same_v<M, float>) {
    const int64_t dim = job.gradient.dim;
    if (job.table.dtype == Dtype::BFloat16) {
      return update_narrow<c10::BFloat16, round_for_bfloat16>(job.table, dim, run, update);
    }
    if (job.table.dtype == Dtype::Float16) {
      return update_narrow<c10::Half, round_for_float16>(job.table, dim, run, update);
    }
  }
  update(run);
}

/// The groups from `first` up to `last` are all repeated or all single, here and in `write_sums`.
template <typename M>
void update_groups(const UpdateJob& job, const Groups& groups, int64_t first, int64_t last,
                   c10::function_ref<void(Run<M>)> update) {
  const int64_t dim = job.gradient.dim;
  const bool are_repeated = first < groups.repeated;
  const int64_t run_rows = ceil_div(kRunElements, dim);
  const int64_t slice_rows =
      are_repeated ? std::max(ceil_div(kSliceElements, dim), ceil_div(last - first, kMostSlices))
                   : run_rows;
  const auto buffer = make_scratch<M>(std::min(last - first, slice_rows) * dim);
  const auto sums = std::make_unique_for_overwrite<const M*[]>(run_rows);
  for (int64_t slice = first; slice < last; slice += slice_rows) {
    const int64_t slice_end = std::min(slice + slice_rows, last);
    if (are_repeated) {
      with_width<M>(dim, [&](auto width) {
        sum_groups(job.gradient, groups, width, slice, slice_end, buffer.get());
      });
    }
    const M* sum = buffer.get();
    for (int64_t group = slice; group < slice_end; group += run_rows) {
      const int64_t count = std::min(run_rows, slice_end - group);
      if (are_repeated) {
        std::generate_n(sums.get(), count, [&] { return std::exchange(sum, sum + dim); });
      } else {
        find_single_terms(job.gradient, groups, group, count, buffer.get(), sums.get());
      }
      const int64_t* rows = &groups.rows[group];
      auto* weights = static_cast<M*>(job.table.weights);
      update_run<M>(job, {count, rows, last - group, weights, rows, sums.get()}, update);
    }
  }
}

template <typename M>
void write_sums(const TableGradient& gradient, const Groups& groups, int64_t first, int64_t last,
                M* sums) {
  const int64_t dim = gradient.dim;
  M* out = sums + first * dim;
  if (first < groups.repeated) {
    return with_width<M>(
        dim, [&](auto width) { sum_groups(gradient, groups, width, first, last, out); });
  }
  std::vector<const M*> terms(last - first);
  find_single_terms(gradient, groups, first, last - first, out, terms.data());
  for (const M* term : terms) {
    widen_row(term, dim, std::exchange(out, out + dim));
  }
}

bool clips_or_decays(const optim::Common& common) {
  return common.l2 != 0 || common.weight_decay_factor != 0 ||
         std::max(common.clipvalue.low, common.clip_weight_min) > -optim::kInfinity ||
         std::min(common.clipvalue.high, common.clip_weight_max) < optim::kInfinity;
}

/// The repeated group that `part` of `whole` of the work comes before. Both terms and rows are
/// work, and a few rows have most terms, so this goes by a sample of each.
int64_t repeated_group_at(const Groups& groups, int64_t part, int64_t whole) {
  if (part == 0 || part == whole || groups.repeated == 0) {
    return part == 0 ? 0 : groups.repeated;
  }
  constexpr int64_t kSamples = 128;
  std::array<int64_t, 2 * kSamples> samples;
  for (int64_t i = 0; i < kSamples; ++i) {
    samples[i] = groups.repeated * i / kSamples;
    samples[kSamples + i] = groups.group_of[groups.repeats[groups.repeat_count * i / kSamples]];
  }
  const auto chosen = samples.begin() + std::ssize(samples) * part / whole;
  std::ranges::nth_element(samples, chosen);
  return *chosen;
}

/// Gives each thread a share of the repeated groups, and then one of the others.
void for_ranges_of(const Groups& groups, int64_t dim, RangeBody body) {
  const int64_t singles = groups.count - groups.repeated;
  const int64_t entries = groups.repeat_count + singles;
  const auto unless_empty = [&](int64_t first, int64_t last) {
    if (first < last) {
      body(first, last);
    }
  };
  parallel_for(entries, dim, [&](int64_t begin, int64_t end) {
    unless_empty(repeated_group_at(groups, begin, entries),
                 repeated_group_at(groups, end, entries));
    unless_empty(groups.repeated + singles * begin / entries,
                 groups.repeated + singles * end / entries);
  });
}

void update_table(const UpdateJob& job, const Groups& groups) {
  ++*job.table.step;
  for_ranges_of(groups, job.gradient.dim, [&](int64_t first, int64_t last) {
    dispatch_math(job.table.dtype, [&]<typename M>() {
      const auto with = [&]<typename Optimizer>(const Optimizer& chosen) {
        const auto update = [&]<typename Width>(Width dim) {
          const RunUpdate<Optimizer, M, Width> on_run(chosen, job.table, dim);
          update_groups<M>(job, groups, first, last, on_run);
        };
        clips_or_decays(chosen.common) ? update(job.gradient.dim)
                                       : with_width<M>(job.gradient.dim, update);
      };
      std::visit(with, *job.optimizer);
    });
  });
}

const Groups& groups_of(const TableGradient& gradient, Dtype dtype, Groups& storage) {
  if (gradient.groups != nullptr) {
    return *gradient.groups;
  }
  if (!storage.rows && gradient.is_merged()) {
    storage.count = gradient.entries();
    storage.rows = make_scratch<int64_t>(storage.count);
    std::copy_n(gradient.sources[0].bags.rows, storage.count, storage.rows.get());
  } else if (!storage.rows) {
    const int64_t element_bytes = dtype == Dtype::Float64 ? sizeof(double) : sizeof(float);
    run_cpu<kIsa>(
        GroupArgs{gradient.sources, &storage, gradient.table_rows, gradient.dim * element_bytes});
  }
  return storage;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const UpdateArgs& args) {
  const auto tables = std::ssize(args.jobs);
  int64_t total = 0;
  int64_t largest = 0;
  for (const UpdateJob& job : args.jobs) {
    const int64_t work = job.gradient.entries() * job.gradient.dim;
    total += work;
    largest = std::max(largest, work);
  }
  const bool threads_take_tables = largest * args.threads <= total;

  std::vector<Groups> groups(tables);
  const int64_t cost = total / std::max<int64_t>(tables, 1);
  parallel_for_pieces(tables, 1, cost, [&](int64_t first, int64_t last) {
    // Backwards, since the rows that the lookup read last are the likeliest to be in the cache.
    for (int64_t i = tables - 1 - first; i >= tables - last; --i) {
      const Groups& ready = groups_of(args.jobs[i].gradient, args.jobs[i].table.dtype, groups[i]);
      if (threads_take_tables) {
        update_table(args.jobs[i], ready);
        groups[i] = {};  // The next table reuses this memory while it is still in the cache.
      }
    }
  });
  for (int64_t i = 0; i < tables && !threads_take_tables; ++i) {
    update_table(args.jobs[i],
                 groups_of(args.jobs[i].gradient, args.jobs[i].table.dtype, groups[i]));
  }
}

template <>
void run_cpu<kIsa>(const RowSumsArgs& args) {
  Groups storage;
  const Groups& groups = groups_of(args.gradient, args.dtype, storage);
  const int64_t dim = args.gradient.dim;
  *args.count = groups.count;
  std::copy_n(groups.rows.get(), groups.count, args.rows);
  for_ranges_of(groups, dim, [&](int64_t first, int64_t last) {
    dispatch_math(args.dtype, [&]<typename M>() {
      write_sums(args.gradient, groups, first, last, static_cast<M*>(args.sums));
    });
  });
}

}  // namespace sparseloom
