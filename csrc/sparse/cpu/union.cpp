// Both patterns are read as one sorted list of (row, column) keys, so short rows cost no branches
// and long rows need no care. The lists are cut into pieces with equal numbers of entries. A merge
// waits on its own last comparison, so each thread advances several pieces in turns.
#include <c10/macros/Macros.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>
#include <ranges>
#include <tuple>
#include <vector>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/union_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

constexpr int64_t kPieceEntries = 1024;
/// A cut moves by one rather than part two equal keys, and there is room for a sentinel.
constexpr int64_t kPieceCapacity = kPieceEntries + PlanBlock::kEntries;
constexpr int kStreams = 4;

template <typename Predicate>
int64_t first_failing(int64_t begin, int64_t end, const Predicate& predicate) {
  return *std::ranges::partition_point(std::views::iota(begin, end), predicate);
}

/// A place in the merge of two patterns.
struct Cut {
  int64_t row;
  int64_t a;
  int64_t b;
};

/// The cut with `count` entries of the two patterns before it, which is in `first_row` or later.
Cut find_cut(const PatternView& a, const PatternView& b, int64_t count, int64_t first_row) {
  const int64_t rows = a.flat_rows();
  if (count >= a.nnz + b.nnz) {
    return {rows - 1, a.nnz, b.nnz};
  }
  const auto ends_before = [&](int64_t r) { return a.crow[r + 1] + b.crow[r + 1] <= count; };
  int64_t reach = 64;  // Nearby rows are still in cache, so the search widens from there.
  while (first_row + reach < rows && ends_before(first_row + reach)) {
    reach *= 2;
  }
  const int64_t row = first_failing(first_row, std::min(rows, first_row + reach), ends_before);
  const int64_t b_end = b.crow[row + 1];
  const int64_t i = first_failing(std::max(a.crow[row], count - b_end),
                                  std::min(a.crow[row + 1], count - b.crow[row]),
                                  [&](int64_t i) { return a.col[i] <= b.col[count - i - 1]; });
  const int64_t j = count - i;
  return {row, i, j + (i > a.crow[row] && j < b_end && a.col[i - 1] == b.col[j])};
}

/// For each entry of a piece's union, whether each side has it.
struct PieceBits {
  std::array<uint64_t, kPieceCapacity / 64> in_a;
  std::array<uint64_t, kPieceCapacity / 64> in_b;
  int64_t count;
};

/// Writes a row's keys sixteen at a time, so that a short row has no loop. The next row overwrites
/// the excess.
template <typename Key, typename Index>
C10_ALWAYS_INLINE void write_row_keys(Key row_key, const Index* __restrict col, int64_t count,
                                      int64_t readable, Key* __restrict keys) {
  constexpr int64_t kStep = 16;
  if (count + kStep > readable) {
    std::transform(col, col + count, keys, [=](Index column) { return row_key + column; });
    return;
  }
  for (int64_t i = 0; i < count; i += kStep) {
#pragma GCC unroll 1  // Unrolled first, it would not be vectorised.
    for (int64_t lane = 0; lane < kStep; ++lane) {
      keys[i + lane] = row_key + col[i + lane];
    }
  }
}

template <typename Key>
void write_keys(const PatternView pattern, int64_t first_row, int64_t last_row, int64_t begin,
                int64_t end, Key* keys) {
  const auto write_rows = [&](const auto* col) {
    for (int64_t row = first_row, start = begin; row <= last_row; ++row) {
      const int64_t stop = std::min(end, pattern.crow[row + 1]);
      write_row_keys<Key>(Key(row - first_row) * pattern.columns, col + start, stop - start,
                          pattern.nnz - start, keys + (start - begin));
      start = stop;
    }
  };
  pattern.col.is_64_bit ? write_rows(static_cast<const int64_t*>(pattern.col.data))
                        : write_rows(static_cast<const int32_t*>(pattern.col.data));
  keys[end - begin] = ~Key{0};
}

/// Packs bit `shift` of 64 bytes.
uint64_t pack_bits(const uint8_t* bytes, int shift) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, bytes + i, sizeof(eight));
    bits |= ((eight >> shift & 0x0101010101010101) * 0x0102040810204080) >> 56 << i;
  }
  return bits;
}

/// The cuts around one piece for each stream.
using Cuts = std::array<Cut, kStreams + 1>;

/// `Key` is an unsigned type that holds `row * columns + column`, with rows counted from the start
/// of their piece, and a sentinel above those.
template <typename Key>
class PieceMerger {
 public:
  void merge(const UnionArgs& args, const Cuts& cuts, PieceBits* pieces) {
    std::array<Position, kStreams> at{};
    std::array<Position, kStreams> ends{};
    for (int s = 0; s < kStreams; ++s) {
      const Cut& from = cuts[s];
      const Cut& to = cuts[s + 1];
      write_keys(args.a, from.row, to.row, from.a, to.a, a_keys_[s]);
      write_keys(args.b, from.row, to.row, from.b, to.b, b_keys_[s]);
      ends[s] = {to.a - from.a, to.b - from.b};
    }

    // A stream has at least as many steps left as its longer side has entries.
    const auto safe_steps = [&](int s) {
      return std::max(ends[s].a - at[s].a, ends[s].b - at[s].b);
    };
    int64_t done = 0;
    while (true) {
      int64_t steps = safe_steps(0);
      for (int s = 1; s < kStreams; ++s) {
        steps = std::min(steps, safe_steps(s));
      }
      if (steps == 0) {
        break;
      }
      at = advance_together(at, done, done + steps);
      done += steps;
    }

    for (int s = 0; s < kStreams; ++s) {
      int64_t count = done;
      while (safe_steps(s) > 0) {
        step(s, at[s], count++);
      }
      pack(sides_[s], count, pieces[s]);
    }
  }

 private:
  struct Position {
    int64_t a;
    int64_t b;
  };

  C10_ALWAYS_INLINE void step(int stream, Position& at, int64_t output) {
    const Key a = a_keys_[stream][at.a];
    const Key b = b_keys_[stream][at.b];
    const int64_t takes_a = a <= b;
    const int64_t takes_b = b <= a;
    sides_[stream][output] = takes_a + 2 * takes_b;
    at.a += takes_a;
    at.b += takes_b;
  }

  // Alone, so that all the positions stay in registers.
  C10_NOINLINE std::array<Position, kStreams> advance_together(
      const std::array<Position, kStreams>& from, int64_t begin, int64_t end) {
    auto [first, second, third, fourth] = from;
    for (int64_t output = begin; output < end; ++output) {
      step(0, first, output);
      step(1, second, output);
      step(2, third, output);
      step(3, fourth, output);
    }
    return {first, second, third, fourth};
  }

  static void pack(uint8_t* sides, int64_t count, PieceBits& piece) {
    const int64_t words = ceil_div(count, 64);
    std::fill(sides + count, sides + words * 64, 0);
    for (int64_t word = 0; word < words; ++word) {
      piece.in_a[word] = pack_bits(sides + word * 64, 0);
      piece.in_b[word] = pack_bits(sides + word * 64, 1);
    }
    piece.count = count;
  }

  Key a_keys_[kStreams][kPieceCapacity];
  Key b_keys_[kStreams][kPieceCapacity];
  uint8_t sides_[kStreams][kPieceCapacity];
};

/// Merges with the narrowest keys that do, since those stay in L1.
class NarrowestMerger {
 public:
  void merge(const UnionArgs& args, const Cuts& cuts, PieceBits* pieces) {
    const __uint128_t keys = __uint128_t(cuts.back().row - cuts.front().row + 1) * args.a.columns;
    if (keys <= UINT32_MAX) {
      merger<uint32_t>().merge(args, cuts, pieces);
    } else if (keys <= UINT64_MAX) {
      merger<uint64_t>().merge(args, cuts, pieces);
    } else {
      merger<__uint128_t>().merge(args, cuts, pieces);
    }
  }

 private:
  template <typename Key>
  using Slot = std::unique_ptr<PieceMerger<Key>>;

  template <typename Key>
  PieceMerger<Key>& merger() {
    Slot<Key>& slot = std::get<Slot<Key>>(mergers_);
    if (!slot) {
      slot = std::make_unique_for_overwrite<PieceMerger<Key>>();
    }
    return *slot;
  }

  std::tuple<Slot<uint32_t>, Slot<uint64_t>, Slot<__uint128_t>> mergers_;
};

std::vector<PieceBits> merge_pieces(const UnionArgs& args) {
  constexpr int64_t kGroupEntries = kStreams * kPieceEntries;
  const int64_t groups = ceil_div(args.a.nnz + args.b.nnz, kGroupEntries);
  std::vector<PieceBits> pieces(groups * kStreams);
  parallel_for(groups, kGroupEntries, [&](int64_t begin, int64_t end) {
    NarrowestMerger merger;
    Cuts cuts{find_cut(args.a, args.b, begin * kGroupEntries, 0)};
    for (int64_t group = begin; group < end; ++group, cuts.front() = cuts.back()) {
      for (int s = 1; s <= kStreams; ++s) {
        cuts[s] = find_cut(args.a, args.b, (group * kStreams + s) * kPieceEntries, cuts[s - 1].row);
      }
      merger.merge(args, cuts, &pieces[group * kStreams]);
    }
  });
  return pieces;
}

/// Joins the pieces' bits, and returns the number of blocks used.
int64_t write_plan(const std::vector<PieceBits>& pieces, PlanBlock* plan) {
  int64_t nnz = 0;
  for (const PieceBits& piece : pieces) {
    const int shift = nnz % 64;
    PlanBlock* block = plan + nnz / 64;
    for (int64_t word = 0; word * 64 < piece.count; ++word, ++block) {
      block->in_a |= piece.in_a[word] << shift;
      block->in_b |= piece.in_b[word] << shift;
      if (shift > 0 && (word + 1) * 64 - shift < piece.count) {
        block[1].in_a = piece.in_a[word] >> (64 - shift);
        block[1].in_b = piece.in_b[word] >> (64 - shift);
      }
    }
    nnz += piece.count;
  }
  const int64_t blocks = ceil_div(nnz, 64);
  for (int64_t i = 1; i < blocks; ++i) {
    plan[i].a_start = plan[i - 1].a_start + std::popcount(plan[i - 1].in_a);
    plan[i].b_start = plan[i - 1].b_start + std::popcount(plan[i - 1].in_b);
  }
  return blocks;
}

/// A row starts after the entries of both sides before it, less those that they share.
void write_crow(const UnionArgs& args, int64_t blocks) {
  const Indices a_crow = args.a.crow;
  int64_t row = 0;
  int64_t shared = 0;
  const auto write_rows_up_to = [&](int64_t a_entry) {
    for (; row <= args.a.flat_rows() && a_crow[row] <= a_entry; ++row) {
      args.crow.set(row, a_crow[row] + args.b.crow[row] - shared);
    }
  };
  for (const PlanBlock* block = args.plan; block < args.plan + blocks; ++block) {
    for (uint64_t both = block->in_a & block->in_b; both != 0; both &= both - 1) {
      write_rows_up_to(block->a_start + std::popcount(block->in_a & (both - 1) & ~both));
      ++shared;
    }
  }
  write_rows_up_to(args.a.nnz);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const UnionArgs& args) {
  write_crow(args, write_plan(merge_pieces(args), args.plan));
}

template <>
void run_cpu<kIsa>(const IntersectionArgs& args) {
  constexpr int64_t kEntries = PlanBlock::kEntries;
  parallel_for(ceil_div(args.nnz, kEntries), kEntries, [args](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const PlanBlock block = args.plan[i];
      int64_t shared = block.shared_before(i);
      for (uint64_t both = block.in_a & block.in_b; both != 0; both &= both - 1, ++shared) {
        const uint64_t earlier = (both - 1) & ~both;
        args.a_positions[shared] = block.a_start + std::popcount(block.in_a & earlier);
        args.b_positions[shared] = block.b_start + std::popcount(block.in_b & earlier);
      }
    }
  });
}

}  // namespace sparseloom
