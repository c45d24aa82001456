// Sorts entries into those whose key is repeated and those that are alone, and numbers the groups.
//
// Each key has a slot of two bits, so that a batch's slots stay in the cache. A repeated key's
// group is the rank of its slot among the repeated ones. The few keys that share a slot are then
// parted.
//
// Whether a key is new is a coin toss, so the loops decide that with arithmetic and not with
// branches. See in_fours.h for why they are many and short.
#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "csrc/core/cpu/in_fours.h"
#include "csrc/core/cpu/vec.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

constexpr int32_t kAlone = Groups::kAlone;
constexpr int64_t kSpill = 16;

class Slots {
 public:
  /// All keys are below `key_limit`, if that is not 0.
  Slots(int64_t entries, int64_t key_limit)
      : are_keys_(key_limit > 0 && key_limit <= std::min(2 * kSlotsPerEntry * entries, kMostSlots)),
        count_(are_keys_ ? key_limit : std::min(kSlotsPerEntry * (entries + 1), kMostSlots)),
        words_(make_scratch<uint64_t>(words() + 1)) {
    std::fill_n(words_.get(), words() + 1, 0);
  }

  /// If not, two keys may share a slot.
  bool are_keys() const { return are_keys_; }

  /// An entry whose row is kNoRow or `left_out` gets a slot past the others.
  void find(const int64_t* keys, const int64_t* rows, int64_t left_out, int64_t count,
            int32_t* slots) const {
    const auto with = [=, spare = spare_slot()](const auto& slot_of) {
      for (int64_t i = 0; i < count; ++i) {
        const auto slot = static_cast<int32_t>(slot_of(keys[i]));
        slots[i] = (rows[i] == kNoRow) | (rows[i] == left_out) ? spare : slot;
      }
    };
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    are_keys_ ? with(std::identity{}) : with([range = static_cast<uint32_t>(count_)](uint64_t key) {
      return (key * kGoldenRatio >> 32) * range >> 32;
    });
  }

  /// This leaves the memory bus idle, so for each entry it also requests `step` more bytes from
  /// `wanted` on.
  C10_NOINLINE void mark(const int32_t* slots, int64_t count, const char* wanted, int64_t step) {
    uint64_t* words = words_.get();
    for_each_value(slots, 0, count, [&](int64_t /*entry*/, uint32_t slot) {
      prefetch<Into::L2>(std::exchange(wanted, wanted + step));
      uint64_t& word = words[slot / kSlotsPerWord];
      const uint64_t seen = uint64_t{1} << slot % kSlotsPerWord;
      word |= seen | (word & seen) << kSlotsPerWord;
    });
  }

  /// Replaces each slot by its rank among the repeated ones, by kAlone, or by kNoRow. Returns how
  /// many are repeated.
  C10_NOINLINE int32_t rank(int32_t* slots, int64_t count) {
    uint64_t* words = words_.get();
    uint32_t total = 0;
    for (int64_t i = 0, end = this->words(); i < end; ++i) {
      const uint64_t repeated = words[i] >> kSlotsPerWord << kSlotsPerWord;
      words[i] = repeated | total;
      total += std::popcount(repeated);
    }
    // This makes the rank of the spare slot kNoRow.
    words[this->words()] = uint64_t{1} << kSlotsPerWord | static_cast<uint32_t>(kNoRow);
    for (int64_t i = 0; i < count; ++i) {
      const auto slot = static_cast<uint32_t>(slots[i]);
      const uint64_t word = words[slot / kSlotsPerWord];
      const uint32_t up_to_slot = static_cast<uint32_t>(word >> kSlotsPerWord) << (~slot % 32);
      const int32_t is_repeated = static_cast<int32_t>(up_to_slot) >> 31;
      const auto rank = static_cast<int32_t>(word + std::popcount(up_to_slot) - 1);
      slots[i] = (rank & is_repeated) | (kAlone & ~is_repeated);
    }
    return static_cast<int32_t>(total);
  }

 private:
  static constexpr int64_t kSlotsPerEntry = 16;
  static constexpr int64_t kMostSlots = int64_t{1} << 30;
  /// The upper half of a word says which slots are repeated. The lower half says which were seen,
  /// and later how many before them are repeated.
  static constexpr uint32_t kSlotsPerWord = 32;

  int64_t words() const { return ceil_div(count_, kSlotsPerWord); }
  int32_t spare_slot() const { return static_cast<int32_t>(words() * kSlotsPerWord); }

  bool are_keys_;
  int64_t count_;
  Scratch<uint64_t> words_;
};

/// Fills in `repeats` and `singles`, and returns the number of singles.
C10_NOINLINE int64_t list_entries(Groups& groups, int32_t size) {
  const int32_t* group_of = groups.group_of.get();
  int32_t* repeats = groups.repeats.get();
  int32_t* singles = groups.singles.get();
  for_each_value(group_of, 0, size, [&](int32_t entry, int32_t group) {
    *repeats = *singles = entry;
    repeats += group >= 0;
    asm("" : "+r"(group));  // Else the compiler sees that the two tests are related, and branches.
    singles += group == kAlone;
  });
  groups.repeat_count = repeats - groups.repeats.get();
  return singles - groups.singles.get();
}

/// Gives new groups to the keys that lost their slot's group to another.
void part_shared_slots(Groups& groups, const int64_t* keys) {
  std::vector<std::pair<int64_t, int32_t>> strays;
  for (const int32_t entry : std::span(groups.repeats.get(), groups.repeat_count)) {
    if (C10_UNLIKELY(groups.rows[groups.group_of[entry]] != keys[entry])) {
      strays.emplace_back(keys[entry], entry);
    }
  }
  std::ranges::sort(strays);
  for (size_t i = 0; i < strays.size(); ++i) {
    const auto [key, entry] = strays[i];
    if (i == 0 || key != strays[i - 1].first) {
      groups.rows[groups.repeated++] = key;
    }
    groups.group_of[entry] = static_cast<int32_t>(groups.repeated - 1);
  }
}

void number_bags(const BagsView bags, int32_t* bag_of) {
  if (bags.offsets == nullptr) {
    return std::iota(bag_of, bag_of + bags.entries, 0);
  }
  for (int32_t bag = 0; bag < bags.count; ++bag) {
    // What spills over a bag's end is overwritten by the next.
    for (int64_t i = bags.offsets[bag], end = bags.offsets[bag + 1]; i < end; i += kSpill) {
      std::fill_n(bag_of + i, kSpill, bag);
    }
  }
}

void group(const GroupArgs& args) {
  const std::span<const GradientSource> sources = args.sources;
  const auto size = static_cast<int32_t>(TableGradient{sources}.entries());
  Scratch<int64_t> joined;
  if (sources.size() != 1) {
    joined = make_scratch<int64_t>(size);
    for (int64_t* row = joined.get(); const GradientSource& source : sources) {
      row = std::copy_n(source.bags.rows, source.bags.entries, row);
    }
  }
  const int64_t* rows = sources.size() == 1 ? sources[0].bags.rows : joined.get();
  const int64_t* keys = args.ids != nullptr ? args.ids : rows;

  Groups& groups = *args.groups;
  // One block is large enough for the pool to keep, so that the next table finds it in the cache.
  const int64_t length = (ceil_div(size, kSpill) + 1) * kSpill;
  const std::array lists{&groups.repeats, &groups.singles, &groups.group_of, &groups.bag_of};
  const auto block = make_scratch<int32_t>(std::ssize(lists) * length);
  for (int32_t* start = block.get(); Scratch<int32_t>* list : lists) {
    *list = {block, std::exchange(start, start + length)};
  }
  groups.rows = make_scratch<int64_t>(int64_t{size} + 1);
  int32_t* group_of = groups.group_of.get();  // At first, the slots.
  int64_t* row_of = groups.rows.get();

  Slots slots(size, args.ids != nullptr ? 0 : args.table_rows);
  slots.find(keys, rows, args.ids != nullptr ? kNoRow : kUnknownRow, size, group_of);
  for (int64_t begin = 0; const auto& [bags, values] : sources) {
    const int64_t step = args.gradient_bytes * bags.count / std::max<int64_t>(bags.entries, 1);
    slots.mark(group_of + begin, bags.entries, static_cast<const char*>(values),
               std::min<int64_t>(step, kCacheLine));
    number_bags(bags, groups.bag_of.get() + begin);
    begin += bags.entries;
  }
  groups.repeated = slots.rank(group_of, size);
  const int64_t singles = list_entries(groups, size);

  for_each_value(groups.repeats.get(), 0, groups.repeat_count,
                 [=](int64_t /*i*/, int32_t entry) { row_of[group_of[entry]] = keys[entry]; });
  if (!slots.are_keys()) {
    part_shared_slots(groups, keys);
  }
  std::transform(groups.singles.get(), groups.singles.get() + singles, row_of + groups.repeated,
                 [=](int32_t entry) { return keys[entry]; });
  groups.count = groups.repeated + singles;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const GroupArgs& args) {
  group(args);
}

}  // namespace sparseloom
