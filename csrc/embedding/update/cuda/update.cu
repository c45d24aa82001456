// A group of lanes takes each sorted entry. The one at the start of a run sums it and updates its
// row. Tables with the same kind of optimizer and math type share one sort and one launch.
#include <map>

#include "csrc/core/cuda/dtype.cuh"
#include "csrc/core/cuda/reduce.cuh"
#include "csrc/embedding/optimizers/update_math.h"
#include "csrc/embedding/update/cuda/sorted_uses.cuh"

namespace sparseloom {
namespace cuda {
namespace {

template <typename Optimizer>
struct PlacedTable {
  int64_t first;  // key
  int dim;
  TableView view;
  Optimizer optimizer;
};

/// One row of a table, in its math type.
template <typename M>
struct StoredRow {
  const TableView& view;
  int64_t index;
  int64_t start;

  __device__ Held<M> load(Columns columns) const {
    if constexpr (std::is_same_v<M, float>) {
      if (view.dtype == Dtype::BFloat16) {
        return columns.load(weights<__nv_bfloat16>());
      }
      if (view.dtype == Dtype::Float16) {
        return columns.load(weights<__half>());
      }
    }
    return columns.load(weights<M>());
  }

  __device__ void store(Columns columns, const Held<M>& values) const {
    if constexpr (std::is_same_v<M, float>) {
      if (view.dtype == Dtype::BFloat16) {
        return store_rounded<__nv_bfloat16, round_for_bfloat16>(columns, values);
      }
      if (view.dtype == Dtype::Float16) {
        return store_rounded<__half, round_for_float16>(columns, values);
      }
    }
    columns.store(weights<M>(), values);
  }

  template <typename T, auto round>
  __device__ void store_rounded(Columns columns, Held<M> values) const {
    const uint32_t key = rounding_key(view.seed, *view.step, view.first_row + index);
    columns.for_each(
        [&](int i, int column) { values[i] = round(values[i], random_bits_32(key, column)); });
    columns.store(weights<T>(), values);
  }

  template <typename T>
  __device__ T* weights() const {
    return static_cast<T*>(view.weights) + start;
  }
  __device__ M* slot(int number) const { return static_cast<M*>(view.slots[number]) + start; }
};

template <typename Optimizer, typename M>
__device__ void begin_step(const Jobs<PlacedTable<Optimizer>>& tables,
                           ElementUpdate<Optimizer, M>* updates) {
  if (const int64_t i = thread_index(); i < tables.count()) {
    const TableView& view = tables[i].view;
    updates[i] =
        ElementUpdate<Optimizer, M>(tables[i].optimizer, *view.learning_rate, ++*view.step);
  }
}

template <typename Optimizer, typename M>
__device__ void update_rows(const SortedUses<M>& sorted, const Jobs<PlacedTable<Optimizer>>& tables,
                            const ElementUpdate<Optimizer, M>* updates) {
  // A warp's idle lanes stay, with no columns, because a row-wise optimizer shuffles.
  const int64_t start = sorted.group();
  const bool is_active = sorted.starts_run(start);
  if (!__any_sync(kAllLanes, is_active)) {
    return;
  }
  const int64_t key = is_active ? sorted.keys[start] : 0;
  const int index = is_active ? tables.owner_of(key) : 0;
  const TableView& view = tables[index].view;
  const int dim = tables[index].dim;
  const int64_t row = key - tables[index].first;
  const StoredRow<M> stored{view, row, row * dim};
  const Columns first_pass = sorted.columns(is_active ? dim : 0);

  Held<M> sums{};
  M row_state = 0;
  if constexpr (optim::kIsRowwise<Optimizer>) {
    M* slot = static_cast<M*>(view.slots[0]);
    M state = is_active ? slot[row] : 0;
    M squares = 0;
    for (Columns columns = first_pass; columns.any(); columns.advance()) {
      const Held<M> weights = stored.load(columns);
      sums = sorted.sum_run(start, columns);
      columns.for_each([&](int i, int /*column*/) {
        const M gradient = updates[index].gradient(weights[i], sums[i]);
        squares += gradient * gradient;
      });
    }
    row_state =
        updates[index].rule.start_row(warp_reduce(squares, Sum{}, sorted.lanes) / dim, state);
    __syncwarp();  // Every lane has read the slot.
    if (is_active && first_pass.first == 0) {
      slot[row] = state;
    }
  }

  constexpr int kElementSlots = optim::kIsRowwise<Optimizer> ? 0 : Optimizer::kSlots;
  const bool has_sums = optim::kIsRowwise<Optimizer> && dim <= kColumnsPerLane * sorted.lanes;
  for (Columns columns = first_pass; columns.any(); columns.advance()) {
    // These loads are in flight while the gradient is summed.
    Held<M> weights = stored.load(columns);
    Held<M> states[optim::kMaxSlots];
    for (int slot = 0; slot < kElementSlots; ++slot) {
      states[slot] = columns.load(stored.slot(slot));
    }
    if (!has_sums) {
      sums = sorted.sum_run(start, columns);
    }
    const ElementUpdate<Optimizer, M> update = updates[index];
    columns.for_each([&](int i, int /*column*/) {
      M slots[optim::kMaxSlots] = {row_state};
      for (int slot = 0; slot < kElementSlots; ++slot) {
        slots[slot] = states[slot][i];
      }
      weights[i] = update(weights[i], sums[i], slots);
      for (int slot = 0; slot < kElementSlots; ++slot) {
        states[slot][i] = slots[slot];
      }
    });
    stored.store(columns, weights);
    for (int slot = 0; slot < kElementSlots; ++slot) {
      columns.store(stored.slot(slot), states[slot]);
    }
  }
}

template <typename Optimizer, typename M>
void update_tables(CudaContext& context, const std::vector<UpdateJob>& jobs) {
  std::vector<TableGradient> gradients;
  std::vector<PlacedTable<Optimizer>> placed;
  int64_t keys = 0;
  for (const UpdateJob& job : jobs) {
    gradients.push_back(job.gradient);
    placed.push_back(
        {keys, static_cast<int>(job.gradient.dim), job.table, std::get<Optimizer>(*job.optimizer)});
    keys += job.gradient.table_rows;
  }
  const int count = static_cast<int>(jobs.size());
  const SortedUses<M> sorted = sort_uses<M>(context, gradients);
  const Jobs tables(context, placed);
  auto* updates = context.scratch<ElementUpdate<Optimizer, M>>(count);
  launch<begin_step<Optimizer, M>>(context, grid_for(count), tables, updates);
  constexpr bool is_light = Optimizer::kSlots < 2 && !optim::kIsRowwise<Optimizer>;
  launch<update_rows<Optimizer, M>, kResident<M, is_light ? 3 : 2>>(
      context, sorted.grid(sorted.count), sorted, tables, updates);
}

template <typename M>
__device__ void mark_runs(const SortedUses<M>& sorted, int64_t* marks) {
  if (const int64_t i = thread_index(); i <= sorted.count) {
    marks[i] = sorted.starts_run(i);
  }
}

template <typename M>
__device__ void write_sums(const SortedUses<M>& sorted, const int64_t* runs_before, int64_t* rows,
                           M* out, int64_t* count) {
  const int64_t start = sorted.group();
  if (thread_index() == 0) {
    *count = runs_before[sorted.count];
  }
  if (!sorted.starts_run(start)) {
    return;
  }
  const int64_t run = runs_before[start];
  Columns columns = sorted.columns(sorted.width);
  if (columns.first == 0) {
    rows[run] = sorted.keys[start];
  }
  for (; columns.any(); columns.advance()) {
    columns.store(out + run * sorted.width, sorted.sum_run(start, columns));
  }
}

template <typename M>
void merge(CudaContext& context, const RowSumsArgs& args) {
  M* sums = static_cast<M*>(args.sums);
  context.fill_zero(sums, args.capacity * args.gradient.dim);
  context.fill_zero(args.rows, args.capacity);
  context.fill_zero(args.count, 1);
  const SortedUses<M> sorted = sort_uses<M>(context, {&args.gradient, 1});
  auto* runs_before = context.scratch<int64_t>(sorted.count + 1);
  launch<mark_runs<M>>(context, grid_for(sorted.count + 1), sorted, runs_before);
  context.exclusive_sum(runs_before, sorted.count + 1);
  launch<write_sums<M>>(context, sorted.grid(sorted.count), sorted, runs_before, args.rows, sums,
                        args.count);
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const UpdateArgs& args, CudaContext& context) {
  std::map<std::pair<size_t, bool>, std::vector<UpdateJob>> by_kind;
  for (const UpdateJob& job : args.jobs) {
    by_kind[{job.optimizer->index(), job.table.dtype == Dtype::Float64}].push_back(job);
  }
  for (const auto& kind : by_kind) {
    std::visit(
        [&]<typename Optimizer>(const Optimizer& /*first*/) {
          if (kind.first.second) {
            cuda::update_tables<Optimizer, double>(context, kind.second);
          } else {
            cuda::update_tables<Optimizer, float>(context, kind.second);
          }
        },
        *kind.second.front().optimizer);
  }
}

template <>
void run_cuda(const RowSumsArgs& args, CudaContext& context) {
  dispatch_math(args.dtype, [&]<typename M>() { cuda::merge<M>(context, args); });
}

}  // namespace sparseloom
