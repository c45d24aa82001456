// A counting sort on group numbers, which a hash table hands out. Whether an id is new is a coin
// toss, so the loops decide that with arithmetic and not with branches.
#include <sparseloom/embedding/update_kernel.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Numbers the distinct rows from 1, and counts their entries. Entries with no row get number 0.
int32_t number_rows(std::span<const GradientSource> sources, int64_t entries, int64_t* rows,
                    int32_t* counts, int32_t* numbers) {
  const uint64_t cell_count = std::bit_ceil<uint64_t>(2 * entries + 2);
  const int shift = 64 - std::countr_zero(cell_count);
  std::vector<int32_t> cells(cell_count);
  int32_t next = 1;
  for (const GradientSource& source : sources) {
    for (const int64_t row : std::span(source.bags.rows, source.bags.entries)) {
      if (row < 0) {
        *numbers++ = 0;
        continue;
      }
      rows[0] = row;  // An empty cell holds 0, so it ends the search like a match.
      uint64_t cell = mix_bits(row) >> shift;
      while (rows[cells[cell]] != row) {
        cell = (cell + 1) & (cell_count - 1);
      }
      const int32_t is_new = cells[cell] == 0;
      const int32_t number = cells[cell] | (next & -is_new);
      cells[cell] = number;
      rows[next] = row;
      next += is_new;
      ++counts[number];
      *numbers++ = number;
    }
  }
  return next - 1;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<Isa::CPU_CAPABILITY>(const GroupArgs& args) {
  const std::span<const GradientSource> sources = args.sources;
  auto& [count, rows, starts, uses] = *args.groups;
  const int64_t entries = TableGradient{sources}.entries();
  const auto numbers = std::make_unique_for_overwrite<int32_t[]>(entries);
  rows = std::make_unique_for_overwrite<int64_t[]>(entries + 2);
  starts = std::make_unique<int32_t[]>(entries + 1);
  uses = std::make_unique_for_overwrite<Groups::Use[]>(entries);

  count = number_rows(sources, entries, rows.get(), starts.get(), numbers.get());
  std::shift_left(rows.get(), rows.get() + count + 1, 1);

  // Each cursor ends up at the end of its group, which is the start of the next.
  int32_t* cursors = starts.get();
  int32_t total = 0;
  for (int64_t number = 1; number <= count; ++number) {
    total += std::exchange(cursors[number], total);
  }
  cursors[0] = total;  // Entries with no row go behind all the others.
  const int32_t* number = numbers.get();
  for (int32_t source = 0; source < std::ssize(sources); ++source) {
    const BagsView bags = sources[source].bags;
    for (int32_t bag = 0, entry = 0; bag < bags.count; ++bag) {
      for (const int64_t end = bags.end(bag); entry < end; ++entry) {
        uses[cursors[*number++]++] = {source, bag, entry};
      }
    }
  }
  starts[0] = 0;
}

}  // namespace sparseloom
