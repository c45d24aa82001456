#include "patterns.h"

#include <numeric>

#include "csrc/sparse/cuda/rows.cuh"

namespace sparseloom::testing {

TestPattern::TestPattern(const Integers& lengths, Dtype index_dtype, int64_t batch, int64_t columns)
    : batch(batch),
      rows(std::ssize(lengths) / batch),
      columns(columns > 0 || lengths.empty() ? columns : std::ranges::max(lengths)),
      nnz(std::reduce(lengths.begin(), lengths.end())),
      crow(index_dtype, flat_rows() + 1),
      col(index_dtype, nnz) {
  int64_t entry = 0;
  for (int64_t row = 0; row < flat_rows(); ++row) {
    crow.mutable_indices().set(row, entry);
    // One column from each of equal stretches, so that they increase.
    for (int64_t i = 0; i < lengths[row]; ++i) {
      const int64_t stretch = this->columns / lengths[row];
      col.mutable_indices().set(entry++, i * stretch + random_below(stretch));
    }
  }
  crow.mutable_indices().set(flat_rows(), entry);
}

TestTranspose::TestTranspose(const TestPattern& original)
    : pattern(original), order(Dtype::Int64, original.nnz) {
  std::swap(pattern.rows, pattern.columns);
  pattern.crow = Array(original.crow.dtype(), pattern.flat_rows() + 1);
  reference(TransposeArgs{original.view(), pattern.crow.mutable_indices(),
                          pattern.col.mutable_indices(), order.as<int64_t>()});
}

Integers threshold_lengths(int width) {
  const int warp_depth = cuda::kWarpSize / width;
  Integers lengths = {0, 1, 2, 3, 0, 5};
  const auto add_around = [&](int64_t limit) {
    lengths.insert(lengths.end(), {limit - 1, limit, limit + 1, 0});
  };
  for (int depth = 1; depth <= warp_depth; depth *= 2) {
    add_around(cuda::kGroupSteps * depth);
  }
  add_around(std::min(cuda::kWarpSteps * warp_depth, cuda::kWarpEntries));
  return lengths;
}

Integers mixed_lengths() { return among(60, 1, {0, 3, 0, 70, 2, cuda::kWarpEntries + 3}); }

Integers split_lengths() {
  return {2, cuda::kLeastPartLength + 1, 0, cuda::kLeastPartLength, 2 * cuda::kLeastPartLength + 70,
          5};
}

Integers among(int64_t count, int64_t usual, const Integers& others) {
  Integers lengths(count, usual);
  lengths.insert(lengths.begin() + count / 2, others.begin(), others.end());
  return lengths;
}

Array random_permutation(int64_t size) {
  Integers order(size);
  for (int64_t i = 0; i < size; ++i) {
    order[i] = i;
    std::swap(order[i], order[random_below(i + 1)]);
  }
  return Array::of_indices(Dtype::Int32, order);
}

}  // namespace sparseloom::testing
