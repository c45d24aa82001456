// How the softmax goes through its rows.
//
// Values are [nnz, heads]. Each thread takes whole rows, and works through them in blocks that fit
// in L1. A short row is a few whole vectors with no loop for its tail: loads past its end are
// masked, and stores past its end are overwritten by later rows. A block with no room for that
// after it, or of a 16-bit type, goes through padded buffers.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "csrc/core/parallel.h"
#include "csrc/sparse/cpu/exp.h"
#include "csrc/sparse/cpu/lanes.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

constexpr int64_t kBlockElements = 2048;
/// Long sums go in parts of this many steps, which keeps their rounding error small.
constexpr int64_t kStepsPerPart = 128;

/// A row with one head: the lanes hold consecutive entries, and a reduction fills all lanes. A step
/// is two vectors, so that most rows take one, unless one vector is wide enough for that.
template <typename T, int64_t vectors = kIsa == Isa::AVX512 ? 1 : 2>
struct EntryLanes {
  static constexpr int64_t kStep = vectors * kLanes<T>;

  int64_t begin;
  int64_t end;

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(const Visit& visit) const {
    for (int64_t i = begin; i < end; i += kStep) {
      visit(i);
      if constexpr (vectors == 2) {
        visit(i + kLanes<T>);
      }
    }
  }

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum(const Term& term) const {
    return Vec<T>(sum_lanes(sum_in_lanes(term)));
  }

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum_in_lanes(const Term& term) const {
    Vec<T> total(0);
    int64_t i = begin;
    while (i + kStep < end) {
      Vec<T> part(0);
      const int64_t stop = std::min(end - kStep, i + kStepsPerPart * kStep);
      for (; i < stop; i += kStep) {
        part += vectors == 2 ? term(i) + term(i + kLanes<T>) : term(i);
      }
      total += part;
    }
    return total + step(term, i, end - i);
  }

  /// The terms of `count` entries from `i` on, which are at most a step.
  template <typename Term>
  C10_ALWAYS_INLINE static Vec<T> step(const Term& term, int64_t i, int64_t count) {
    const auto* masks = &kLaneMasks<T, kStep>[kStep - count];
    Vec<T> terms = term(i) & Vec<T>::loadu(masks);
    if constexpr (vectors == 2) {
      terms += term(i + kLanes<T>) & Vec<T>::loadu(masks + kLanes<T>);
    }
    return terms;
  }

  C10_ALWAYS_INLINE Vec<T> max(const T* x) const { return Vec<T>(max_lanes(max_in_lanes(x))); }

  C10_ALWAYS_INLINE Vec<T> max_in_lanes(const T* x) const {
    const Vec<T> lowest(kMinusInfinity<T>);
    Vec<T> result = lowest;
    for_each([&](int64_t i) {
      result = larger(result, Vec<T>::blendv(lowest, load(x + i), lanes_below<T>(end - i)));
    });
    return result;
  }

  int64_t distinct_lanes() const { return 1; }
};

/// A row whose heads fit into a vector several times, so that the lanes hold several entries.
template <typename T>
struct PackedLanes : EntryLanes<T, 1> {
  int64_t heads;

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum(const Term& term) const {
    return fold(this->sum_in_lanes(term), std::plus());
  }

  C10_ALWAYS_INLINE Vec<T> max(const T* x) const { return fold(this->max_in_lanes(x), larger<T>); }

  int64_t distinct_lanes() const { return heads; }

 private:
  /// Gives each lane the combination of all the lanes of its head.
  template <int64_t distance = kLanes<T> / 2, typename Combine>
  C10_ALWAYS_INLINE Vec<T> fold(Vec<T> values, const Combine& combine) const {
    if constexpr (distance > 1) {
      if (distance >= heads) {
        return fold<distance / 2>(combine(values, swap_lanes<distance>(values)), combine);
      }
    }
    return values;
  }
};

/// Up to a vector's worth of a row's heads: each lane follows one head down the entries.
template <typename T>
struct HeadLanes {
  int64_t begin;
  int64_t end;
  int64_t heads;
  int64_t lanes;

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(const Visit& visit) const {
    for (int64_t i = begin; i < end; i += heads) {
      visit(i);
    }
  }

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum(const Term& term) const {
    Vec<T> total(0);
    for (int64_t i = begin; i < end;) {
      Vec<T> part(0);
      for (const int64_t stop = std::min(end, i + kStepsPerPart * heads); i < stop; i += heads) {
        part += term(i);
      }
      total += part;
    }
    return total;
  }

  C10_ALWAYS_INLINE Vec<T> max(const T* x) const {
    Vec<T> result(kMinusInfinity<T>);
    for_each([&](int64_t i) { result = larger(result, load(x + i)); });
    return result;
  }

  int64_t distinct_lanes() const { return lanes; }
};

/// Consecutive whole rows. Offsets count elements from the block's start.
struct Block {
  Indices crow;
  int64_t heads;
  int64_t first_row;
  int64_t last_row;
  int64_t start;
  int64_t size;
  int64_t room;  // how many elements after the block belong to its thread

  template <typename T, typename Visit>
  C10_ALWAYS_INLINE void for_each_row(const Visit visit) const {
    int64_t begin = 0;
    for (int64_t row = first_row; row < last_row; ++row) {
      const int64_t end = crow[row + 1] * heads - start;
      if (heads == 1) {
        visit(EntryLanes<T>{begin, end});
      } else if (heads < kLanes<T> && (heads & (heads - 1)) == 0) {
        visit(PackedLanes<T>{{begin, end}, heads});
      } else {
        // The last heads go first, since their stores may spill onto the next entry's first.
        for (int64_t head = (heads - 1) / kLanes<T> * kLanes<T>; head >= 0; head -= kLanes<T>) {
          visit(HeadLanes<T>{begin + head, end, heads, std::min(kLanes<T>, heads - head)});
        }
      }
      begin = end;
    }
  }
};

/// Some rows of one head, most of them short, and their sums. Branches on a row's length would be
/// mispredicted, so all rows take their first step together, and the longer ones are listed.
template <typename T>
class ShortRows {
 public:
  /// Few, since memory falls idle while they are gone over again.
  static constexpr int64_t kMost = 16;

  template <typename Term>
  C10_ALWAYS_INLINE ShortRows(const Block& block, int64_t first, const Term& term)
      : count_(std::min(kMost, block.last_row - first)) {
    for (int64_t i = 0; i <= count_; ++i) {
      offsets_[i] = block.crow[first + i] - block.start;
    }
    std::fill_n(offsets_ + count_ + 1, 3, offsets_[count_]);
    int64_t longer = 0;
    for (int64_t i = 0; i < count_; i += 4) {
      std::array<Vec<T>, 4> lanes;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const int64_t begin = offsets_[i + j];
        const int64_t length = offsets_[i + j + 1] - begin;
        lanes[j] = Row::step(term, begin, std::min(length, Row::kStep));
        longer_[longer] = i + j;
        longer += length > Row::kStep;
      }
      const Four<T> sums = sum_lanes(lanes);
      std::memcpy(sums_ + i, &sums, sizeof(sums));
    }
    longer_count_ = longer;
    for (int64_t i = 0; i < longer; ++i) {
      sums_[longer_[i]] += sum_lanes(rest_of(longer_[i]).sum_in_lanes(term));
    }
  }

  /// Whether the sum of each row that has entries is strictly between two bounds.
  C10_ALWAYS_INLINE bool are_sums_between(T low, T high) const {
    int outside = 0;
    for (int64_t i = 0; i < count_; ++i) {
      outside |= (offsets_[i] < offsets_[i + 1]) & !((sums_[i] > low) & (sums_[i] < high));
    }
    return outside == 0;
  }

  /// Calls `write(i, sum)` over all rows. The first steps go last, to overwrite what spilled.
  template <typename Write>
  C10_ALWAYS_INLINE void write_all(const Write& write) const {
    for (int64_t i = 0, count = longer_count_; i < count; ++i) {
      const Vec<T> sum(sums_[longer_[i]]);
      rest_of(longer_[i]).for_each([&](int64_t at) { write(at, sum); });
    }
    for (int64_t i = 0, count = count_; i < count; ++i) {
      const Vec<T> sum(sums_[i]);
      Row{offsets_[i], offsets_[i] + Row::kStep}.for_each([&](int64_t at) { write(at, sum); });
    }
  }

  /// Calls `visit(row, sum)` in order.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (int64_t i = 0; i < count_; ++i) {
      visit(Row{offsets_[i], offsets_[i + 1]}, Vec<T>(sums_[i]));
    }
  }

 private:
  using Row = EntryLanes<T>;

  Row rest_of(int64_t row) const { return {offsets_[row] + Row::kStep, offsets_[row + 1]}; }

  int64_t count_;
  int64_t longer_count_;
  int64_t offsets_[kMost + 4];
  int64_t longer_[kMost + 1];
  T sums_[kMost];
};

/// Whether rows are long enough, on average, for `sum_and_write`.
template <typename T, typename Args>
bool has_long_rows(const Args& args) {
  return kIsa != Isa::DEFAULT && args.heads == 1 && args.nnz / (8 * kLanes<T>) >= args.rows;
}

/// Sums `term(i)` over each row of one head. `prepare(row, sum)` then gives whether to go over the
/// row with `write(i, state)`, and that state. A row is written while the next is summed, which
/// keeps memory and arithmetic busy together.
template <typename T, typename Term, typename Prepare, typename Write>
C10_ALWAYS_INLINE void sum_and_write(const Block& block, const Term& term, const Prepare& prepare,
                                     const Write& write) {
  typename std::invoke_result_t<Prepare, EntryLanes<T, 1>, Vec<T>>::second_type state{};
  int64_t written = 0;
  int64_t begin = 0;
  const auto write_up_to = [&](int64_t end) __attribute__((always_inline)) {
    for (; written < end; written += kLanes<T>) {
      write(written, state);
    }
  };
  for (int64_t index = block.first_row; index < block.last_row; ++index) {
    const EntryLanes<T, 1> row{begin, block.crow[index + 1] - block.start};
    const Vec<T> sum = row.sum([&](int64_t i) __attribute__((always_inline)) {
      if (written < begin) {
        write(std::exchange(written, written + kLanes<T>), state);
      }
      return term(i);
    });
    write_up_to(begin);
    const auto [is_wanted, next_state] = prepare(row, sum);
    state = next_state;
    written = is_wanted ? begin : row.end;
    begin = row.end;
  }
  write_up_to(begin);
}

/// A block's part of one array, in the math type `T` and with room after it.
template <typename T>
class Buffer {
 public:
  T* scratch(const Block& block) {
    data_.resize(std::max<size_t>(data_.size(), ceil_div(block.size + kPadding, kLanes<T>)));
    return data();
  }

  template <typename Source>
  const T* to_read(const Block& block, const Source* source) {
    if (const T* direct = in_place(block, source)) {
      return direct;
    }
    at::vec::convert(source + block.start, scratch(block), block.size);
    return data();
  }

  /// Calls `fill(T*)`, and sees that what it writes reaches `target`.
  template <typename Target, typename Fill>
  void write(const Block& block, Target* target, const Fill& fill) {
    T* direct = in_place(block, target);
    fill(direct != nullptr ? direct : scratch(block));
    if (direct == nullptr) {
      at::vec::convert(data(), target + block.start, block.size);
    }
  }

 private:
  static constexpr int64_t kPadding = 2 * kLanes<T>;

  template <typename Stored>
  static auto in_place(const Block& block, Stored* array) {
    if constexpr (std::is_same_v<const Stored, const T>) {
      return block.room >= kPadding ? array + block.start : nullptr;
    } else {
      return nullptr;
    }
  }

  T* data() { return reinterpret_cast<T*>(data_.data()); }

  std::vector<Vec<T>> data_;
};

/// Calls `body(block, buffers...)` for every row, with three buffers that belong to the thread.
template <typename T, typename Args, typename Body>
void for_each_block(const Args& args, const Body& body) {
  const Indices crow = args.crow;
  const int64_t block_entries = kBlockElements / args.heads;
  parallel_for_rows(crow, args.rows, args.heads, [&](int64_t row, int64_t end_row) {
    std::array<Buffer<T>, 3> buffers;
    while (row < end_row) {
      const int64_t limit = crow[row] + block_entries;
      int64_t next = row + 1;
      for (int64_t step = 16; step > 0; step /= 4) {
        while (next + step <= end_row && crow[next + step] <= limit) {
          next += step;
        }
      }
      const int64_t start = crow[row] * args.heads;
      const int64_t end = crow[next] * args.heads;
      body(Block{crow, args.heads, row, next, start, end - start, crow[end_row] * args.heads - end},
           buffers[0], buffers[1], buffers[2]);
      row = next;
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
