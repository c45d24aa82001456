// The entries of several tables, radix sorted by (table, row), and the sum of each run of them.
//
// A frequent row must not keep one group of lanes busy for long. So every aligned stretch of 32
// entries that lies within one run is summed ahead, by a group of its own, and so is every stretch
// of 32 such stretches. The order of all additions is fixed.
#pragma once

#include "csrc/embedding/lookup/cuda/columns.cuh"
#include "csrc/embedding/lookup/cuda/jobs.cuh"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom::cuda {

constexpr int kStretchBits = 5;
constexpr int kStretchLevels = 2;

template <typename M>
struct SortedUses {
  struct alignas(kPackBytes) Use {
    const M* gradient;
    M weight;
    int dim;
  };

  int64_t count;
  const uint64_t* keys;  // [count], sorted: the row, plus the rows of all earlier tables
  uint64_t no_key;       // of the entries without a row, which come last
  const int64_t* order;  // [count], into `uses`
  const Use* uses;
  int lanes;
  int width;                     // the largest dim
  M* stretches[kStretchLevels];  // [count / 32, width] and [count / 1024, width]

  Grid grid(int64_t groups) const { return grid_for(groups * lanes); }
  __device__ int64_t group() const { return thread_index() >> (__ffs(lanes) - 1); }
  __device__ Columns columns(int dim) const {
    return {static_cast<int>(threadIdx.x & (lanes - 1)) * kColumnsPerLane, lanes, dim};
  }
  __device__ static int64_t length_at(int level) { return int64_t{1} << (kStretchBits * level); }

  __device__ bool starts_run(int64_t position) const {
    return position < count && keys[position] != no_key &&
           (position == 0 || keys[position - 1] != keys[position]);
  }

  __device__ bool is_stretch(int64_t position, int level) const {
    const int64_t last = position + length_at(level) - 1;
    return position % length_at(level) == 0 && last < count && keys[last] == keys[position];
  }

  /// Adds the stretches of `level` (at 0, the entries) from `position` that lie before `end` and
  /// within `key`'s run, and moves `position` past them.
  __device__ void add(Held<M>& sums, int64_t& position, int64_t end, uint64_t key, int level,
                      Columns columns) const {
    constexpr int kRows = kRowsInFlight<M>;
    const int64_t length = length_at(level);
#pragma unroll 1
    for (int taken = kRows; taken == kRows && position < end; position += taken * length) {
      // Indices are clamped, since a branch would make each load wait for the one before.
      taken = 0;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int64_t last = position + (i + 1) * length - 1;
        taken += (last < end) & (keys[std::min(last, end - 1)] == key);
      }
      WeightedRow<M> rows[kRows];
      if (level == 0) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const Use use = uses[order[position + (i < taken ? i : 0)]];
          rows[i] = {i < taken ? use.gradient : nullptr, i < taken ? use.weight : 0};
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          rows[i] = {i < taken ? stretch(position, level) + i * width : nullptr, 1};
        }
      }
      accumulate(sums, rows, columns);
    }
  }

  /// Entries lead up to the first stretch, and those to the first longer one; then back down.
  __device__ Held<M> sum_run(int64_t position, Columns columns) const {
    const uint64_t key = keys[position];
    Held<M> sums{};
#pragma unroll 1
    for (int phase = -kStretchLevels; phase <= kStretchLevels; ++phase) {
      const int level = kStretchLevels - std::abs(phase);
      const int64_t next = length_at(level + 1);
      const int64_t end = phase < 0 ? std::min((position + next - 1) & -next, count) : count;
      add(sums, position, end, key, level, columns);
      if (position == count || keys[position] != key) {
        break;
      }
    }
    return sums;
  }

  __device__ M* stretch(int64_t position, int level) const {
    return stretches[level - 1] + (position >> (kStretchBits * level)) * width;
  }
};

namespace detail {

struct PlacedSource {
  int64_t first;  // entry
  GradientSource source;
  int64_t first_key;
  int64_t table_rows;
  int dim;
};

template <typename M>
__device__ void list_uses(const Jobs<PlacedSource>& sources, int64_t count, uint64_t no_key,
                          CudaContext::Pairs pairs, typename SortedUses<M>::Use* uses) {
  const int64_t i = thread_index();
  if (i >= count) {
    return;
  }
  const PlacedSource& placed = sources[sources.owner_of(i)];
  const BagsView bags = placed.source.bags;
  const int64_t entry = i - placed.first;
  const int64_t row = bags.rows[entry];
  const int64_t bag = bags.offsets ? row_of({bags.offsets, true}, bags.count, entry) : entry;
  const bool has_row = row >= 0 && row < placed.table_rows && bag < bags.count;
  pairs.keys[i] = has_row ? placed.first_key + row : no_key;
  pairs.values[i] = i;
  uses[i] = {static_cast<const M*>(placed.source.values) + bag * placed.dim, bags.weight<M>(entry),
             placed.dim};
}

template <typename M>
__device__ void sum_stretches(const SortedUses<M>& sorted, int level) {
  const int64_t start = sorted.group() * sorted.length_at(level);
  if (!sorted.is_stretch(start, level) || sorted.keys[start] == sorted.no_key) {
    return;
  }
  M* out = sorted.stretch(start, level);
  Columns columns = sorted.columns(sorted.uses[sorted.order[start]].dim);
  for (; columns.any(); columns.advance()) {
    Held<M> sums{};
    int64_t position = start;
    sorted.add(sums, position, start + sorted.length_at(level), sorted.keys[start], level - 1,
               columns);
    columns.store(out, sums);
  }
}

}  // namespace detail

template <typename M>
SortedUses<M> sort_uses(CudaContext& context, std::span<const TableGradient> tables) {
  std::vector<detail::PlacedSource> sources;
  int64_t count = 0;
  int64_t keys = 0;
  int width = 1;
  for (const TableGradient& table : tables) {
    for (const GradientSource& source : table.sources) {
      sources.push_back({count, source, keys, table.table_rows, static_cast<int>(table.dim)});
      count += source.bags.entries;
    }
    keys += table.table_rows;
    width = std::max<int>(width, table.dim);
  }
  const auto no_key = static_cast<uint64_t>(keys);
  CudaContext::Pairs pairs{context.scratch<uint64_t>(count), context.scratch<int64_t>(count)};
  auto* uses = context.scratch<typename SortedUses<M>::Use>(count);
  launch<detail::list_uses<M>>(context, grid_for(count), Jobs(context, sources), count, no_key,
                               pairs, uses);
  pairs = context.sort_by_key(pairs, count, std::bit_width(no_key));

  SortedUses<M> sorted{count, pairs.keys, no_key, pairs.values, uses, lanes_for(width), width, {}};
  for (int level = 1; level <= kStretchLevels; ++level) {
    const int64_t stretches = count >> (kStretchBits * level);
    sorted.stretches[level - 1] = context.scratch<M>(stretches * width);
    launch<detail::sum_stretches<M>>(context, sorted.grid(stretches), sorted, level);
  }
  return sorted;
}

}  // namespace sparseloom::cuda
