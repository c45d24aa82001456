#include <sparseloom/core/cpu/isa.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/pattern_kernel.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace sparseloom {

template <>
void run_cpu<kIsa>(const EntryRowsArgs& args) {
  parallel_for_rows(args.crow, args.rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::fill(args.out + args.crow[row], args.out + args.crow[row + 1], row);
    }
  });
}

// A counting sort, on one thread: it runs once for each pattern.
template <>
void run_cpu<kIsa>(const TransposeArgs& args) {
  const PatternView pattern = args.pattern;
  const auto for_each_entry = [&](const auto& visit) {
    for (int64_t matrix = 0; matrix < pattern.batch; ++matrix) {
      for (int64_t row = 0; row < pattern.rows; ++row) {
        const int64_t end = pattern.crow[matrix * pattern.rows + row + 1];
        for (int64_t entry = pattern.crow[matrix * pattern.rows + row]; entry < end; ++entry) {
          visit(entry, row, matrix * pattern.columns + pattern.col[entry]);
        }
      }
    }
  };

  std::vector<int64_t> next(pattern.batch * pattern.columns + 1);
  for_each_entry([&](int64_t, int64_t, int64_t column) { ++next[column]; });
  int64_t start = 0;
  for (int64_t column = 0; column < std::ssize(next); ++column) {
    args.crow.set(column, start);
    start += std::exchange(next[column], start);
  }
  constexpr int64_t kEntriesAhead = 16;
  const auto prefetch = [](MutableIndices array, int64_t position) {
    __builtin_prefetch(static_cast<char*>(array.data) + position * (array.is_64_bit ? 8 : 4));
  };
  for_each_entry([&](int64_t entry, int64_t row, int64_t column) {
    const int64_t ahead = pattern.col[std::min(entry + kEntriesAhead, pattern.nnz - 1)];
    const int64_t later = next[column - pattern.col[entry] + ahead];
    prefetch(args.col, later);
    prefetch(args.order, later);
    const int64_t position = next[column]++;
    args.col.set(position, row);
    args.order.set(position, entry);
  });
}

template <>
void run_cpu<kIsa>(const LinearizeArgs& args) {
  int64_t previous = -1;
  for (int64_t tuple = 0; tuple < args.nnz; ++tuple) {
    int64_t key = 0;
    for (int64_t dim = 0; dim < args.rank; ++dim) {
      const int64_t index = args.indices[tuple * args.rank + dim];
      if (index < 0 || index >= args.sizes[dim]) {
        *args.fault = {Fault::Kind::OutOfRange, tuple, index, args.sizes[dim]};
        return;
      }
      key = key * args.sizes[dim] + index;
    }
    if (key <= previous) {
      *args.fault = {Fault::Kind::UnsortedTuples, tuple};
      return;
    }
    args.out[tuple] = previous = key;
  }
}

}  // namespace sparseloom
