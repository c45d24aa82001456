// Each thread takes whole rows of the product, and joins the rows of B that one names as sets of
// bits. B is packed into words first, so that neighbouring columns cost one step between them.
#include <c10/macros/Macros.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/core/scratch.h"
#include "csrc/sparse/product_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Those of 64 columns that a row has.
struct ColumnWord {
  int64_t index;
  uint64_t bits;
};

class PackedRows {
 public:
  explicit PackedRows(const PatternView& pattern)
      : words_(make_scratch<ColumnWord>(pattern.nnz)),
        rows_(make_scratch<std::span<const ColumnWord>>(pattern.flat_rows())) {
    parallel_for_rows(pattern.crow, pattern.flat_rows(), 1, [&](int64_t begin, int64_t end) {
      ColumnWord* next = words_.get() + pattern.crow[begin];
      for (int64_t row = begin; row < end; ++row) {
        const ColumnWord* first = next;
        ColumnWord word{-1, 0};
        for (int64_t entry = pattern.crow[row], stop = pattern.crow[row + 1]; entry < stop;
             ++entry) {
          const uint64_t column = pattern.col[entry];
          const auto index = static_cast<int64_t>(column / 64);
          const bool is_new = index != word.index;
          word = {index, (is_new ? 0 : word.bits) | uint64_t{1} << column % 64};
          next += is_new;
          next[-1] = word;
        }
        rows_.get()[row] = {first, next};
      }
    });
  }

  const std::span<const ColumnWord>* rows() const { return rows_.get(); }

 private:
  Scratch<ColumnWord> words_;
  Scratch<std::span<const ColumnWord>> rows_;
};

/// Writes `first` plus the number of each set bit, and returns their end. Most words have few, so
/// two are written whether they are there or not, and need room.
template <typename Index>
C10_ALWAYS_INLINE Index* list_bits(uint64_t bits, int64_t first, Index* out) {
  Index* const end = out + std::popcount(bits);
  do {
    for (int i = 0; i < 2; ++i, bits &= bits - 1) {
      *out++ = static_cast<Index>(first + std::countr_zero(bits));
    }
  } while (bits != 0);
  return end;
}

/// Sorts distinct numbers: many by a bit for each, a bit for each word of those, and so on.
class BitSorter {
 public:
  explicit BitSorter(int64_t limit) : spare_(limit + 1) {
    do {
      limit = ceil_div(limit, 64);
      levels_.emplace_back(limit);
    } while (limit > 64);
  }

  /// `numbers` have room for two more.
  std::span<int64_t> sort(std::span<int64_t> numbers) {
    if (numbers.size() <= 4) {
      std::ranges::sort(numbers);
      return numbers;
    }
    for (int shift = 0; std::vector<uint64_t>& level : levels_) {
      for (const uint64_t number : numbers) {
        level[number >> shift >> 6] |= uint64_t{1} << (number >> shift) % 64;
      }
      shift += 6;
    }
    int64_t words = std::ssize(levels_.back());
    std::iota(spare_.begin(), spare_.begin() + words, 0);
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      int64_t* next = numbers.data();
      for (const int64_t word : std::span(spare_).first(words)) {
        next = list_bits(std::exchange((*level)[word], 0), word * 64, next);
      }
      words = next - numbers.data();
      std::copy_n(numbers.data(), level + 1 == levels_.rend() ? 0 : words, spare_.begin());
    }
    return numbers;
  }

 private:
  std::vector<std::vector<uint64_t>> levels_;
  std::vector<int64_t> spare_;
};

/// Adds the columns of one row of the product to `bits`, and lists the words that it first set.
C10_NOINLINE std::span<int64_t> join_rows(const PatternView a, const PackedRows& b, int64_t row,
                                          uint64_t* __restrict bits, int64_t* __restrict touched) {
  constexpr int64_t kAhead = 4;
  const std::span<const ColumnWord>* rows = b.rows() + a.column_base(row);
  size_t count = 0;
  for (int64_t entry = a.crow[row], end = a.crow[row + 1]; entry < end; ++entry) {
    __builtin_prefetch(rows + a.col[std::min(entry + 2 * kAhead, a.nnz - 1)]);
    __builtin_prefetch(rows[a.col[std::min(entry + kAhead, a.nnz - 1)]].data());
    for (const ColumnWord word : rows[a.col[entry]]) {
      touched[count] = word.index;
      count += bits[word.index] == 0;
      bits[word.index] |= word.bits;
    }
  }
  return {touched, count};
}

/// As `join_rows`, for at most 64 words. A register then says which were set, and in order.
C10_NOINLINE std::span<int64_t> join_narrow_rows(const PatternView a, const PackedRows& b,
                                                 int64_t row, uint64_t* __restrict bits,
                                                 int64_t* __restrict touched) {
  const std::span<const ColumnWord>* rows = b.rows() + a.column_base(row);
  uint64_t words = 0;
  for (int64_t entry = a.crow[row], end = a.crow[row + 1]; entry < end; ++entry) {
    for (const ColumnWord word : rows[a.col[entry]]) {
      words |= uint64_t{1} << word.index;
      bits[word.index] |= word.bits;
    }
  }
  return {touched, list_bits(words, 0, touched)};
}

/// The columns of some rows from `first_row` on, until it is known where they go.
template <typename Index>
struct ColumnBlock {
  int64_t first_row;
  int64_t room;
  Scratch<Index> columns = make_scratch<Index>(room);
  int64_t count = 0;
};

template <typename Index>
std::vector<ColumnBlock<Index>> find_columns(const ProductPatternArgs& args, const PackedRows& b,
                                             int64_t begin, int64_t end) {
  constexpr int64_t kBlockColumns = 1 << 19;
  std::vector<uint64_t> bits(ceil_div(args.b.columns, 64));
  std::vector<int64_t> touched(bits.size() + 2);
  BitSorter sorter(std::ssize(bits));
  std::vector<ColumnBlock<Index>> blocks;
  for (int64_t row = begin; row < end; ++row) {
    const std::span<int64_t> words =
        bits.size() <= 64 ? join_narrow_rows(args.a, b, row, bits.data(), touched.data())
                          : sorter.sort(join_rows(args.a, b, row, bits.data(), touched.data()));
    const int64_t most = 64 * std::ssize(words) + 2;
    if (blocks.empty() || blocks.back().count + most > blocks.back().room) {
      blocks.push_back({row, kBlockColumns + most});
    }
    Index* const first = blocks.back().columns.get() + blocks.back().count;
    Index* next = first;
    for (const int64_t word : words) {
      next = list_bits(std::exchange(bits[word], 0), word * 64, next);
    }
    blocks.back().count += args.crow[row + 1] = next - first;
  }
  return blocks;
}

template <typename Index>
void find_product_pattern(const ProductPatternArgs& args) {
  const PackedRows b(args.b);
  const int64_t rows = args.a.flat_rows();
  std::vector<ColumnBlock<Index>> blocks;
  std::mutex mutex;
  parallel_for_rows(args.a.crow, rows, cost_of_an_entry_times(args.b),
                    [&](int64_t begin, int64_t end) {
                      const auto found = find_columns<Index>(args, b, begin, end);
                      const std::scoped_lock lock(mutex);
                      blocks.insert(blocks.end(), found.begin(), found.end());
                    });
  args.crow[0] = 0;
  std::partial_sum(args.crow, args.crow + rows + 1, args.crow);
  const MutableIndices col = args.allocate_col(args.crow[rows]);
  parallel_for(std::ssize(blocks), kGrainSize, [&](int64_t begin, int64_t end) {
    for (ColumnBlock<Index>& block : std::span(blocks).subspan(begin, end - begin)) {
      const Scratch<Index> columns = std::move(block.columns);
      const auto copy_to = [&]<typename To>(To* to) {
        std::transform(columns.get(), columns.get() + block.count, to + args.crow[block.first_row],
                       [](Index column) { return static_cast<To>(column); });
      };
      col.is_64_bit ? copy_to(static_cast<int64_t*>(col.data))
                    : copy_to(static_cast<int32_t*>(col.data));
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const ProductPatternArgs& args) {
  args.b.columns <= INT32_MAX ? find_product_pattern<int32_t>(args)
                              : find_product_pattern<int64_t>(args);
}

}  // namespace sparseloom
