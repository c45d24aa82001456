// Examples in columns, between the text of a file and the tensors of a batch.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "training/data/schema.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {

/// The split of a graph's node that belongs to none.
inline constexpr auto kNoSplit = static_cast<Split>(3);

/// One feature. A vector that does not apply is empty. Apart from a bag's ids and weights, each
/// has the same number of elements for every row.
struct Column {
  std::vector<int64_t> offsets;  ///< a bag's: one more than there are rows
  std::vector<int32_t> ids;
  std::vector<float> weights;
  std::vector<float> numbers;
  // What encoding turns into the above:
  std::vector<double> raw_numbers;
  std::vector<uint64_t> users;

  void fields(auto& archive) { archive(offsets, ids, weights, numbers, raw_numbers, users); }
};

struct Rows {
  int64_t size = 0;
  std::vector<Column> features;
  std::vector<double> labels;  ///< NaN for a node without one
  std::vector<float> weights;
  std::vector<Split> splits;
  std::vector<uint64_t> groups;
  std::vector<std::vector<std::string>> copied;
  // What encoding drops:
  std::vector<double> times;
  std::vector<int64_t> lines;
  Source source;

  /// Adds the rows at these positions of `other`, which has the same columns.
  void append(const Rows& other, std::span<const int32_t> positions);
  void append(const Rows& other);
  Rows select(std::span<const int32_t> positions) const;
  /// Keeps the memory.
  void clear();

  void fields(auto& archive) {
    archive(size, features, labels, weights, splits, times, lines, source.file, source.has_lines);
    if (archive.has_more()) {  // Format 1 ends here.
      archive(groups);
    }
  }
};

/// first, first + 1, ..., last - 1.
std::vector<int32_t> positions_between(int64_t first, int64_t last);

/// The positions below `count` for which `keep` is true.
template <typename Keep>
std::vector<int32_t> positions_where(int64_t count, const Keep& keep) {
  std::vector<int32_t> positions;
  for (int32_t position = 0; position < count; ++position) {
    if (keep(position)) {
      positions.push_back(position);
    }
  }
  return positions;
}

}  // namespace sparseloom::training
