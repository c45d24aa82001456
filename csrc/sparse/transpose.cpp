#include <ATen/Parallel.h>
#include <c10/util/safe_numerics.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"

namespace sparseloom {
namespace {

using Outputs = std::tuple<at::Tensor, at::Tensor, at::Tensor>;  // crow, col, order

Shape transposed_shape(const Pattern& pattern) {
  return concat(dense_rows(pattern, Axis::Columns), pattern.sym_rows());
}

Outputs empty_outputs(const Pattern& pattern) {
  const bool rows_need_64_bits = pattern.sym_rows() > std::numeric_limits<int32_t>::max();
  const at::TensorOptions wide = pattern.stored_col().options().dtype(at::kLong);
  const at::TensorOptions options = rows_need_64_bits ? wide : pattern.stored_col().options();
  return {empty_result({pattern.sym_batch() * pattern.sym_columns() + 1}, options),
          empty_result({pattern.sym_nnz()}, options), empty_result({pattern.sym_nnz()}, wide)};
}

Outputs launch_transpose(const Pattern& pattern) {
  const PatternView view = view_of(pattern);
  int64_t rows = 0;
  TORCH_CHECK(!c10::mul_overflows(view.batch, view.columns, &rows) && rows <= kMaxRows,
              "transpose: the result may have at most 2^40 rows, but shape is ", pattern.shape());
  const auto [crow, col, order] = empty_outputs(pattern);
  launch(pattern.device(), TransposeArgs{view, mutable_indices_of(crow), mutable_indices_of(col),
                                         order.mutable_data_ptr<int64_t>(), at::get_num_threads()});
  return {crow, col, order};
}

Outputs transpose_kernel(const Pattern& pattern) {
  if (pattern.device().is_meta()) {
    return empty_outputs(pattern);
  }
  const Transposed kept = transposed_for_kernel(checked("transpose", pattern));
  return {kept.pattern.crow(), kept.pattern.col(), kept.order.clone()};
}

const PatternOp<decltype(transpose_kernel)> transpose_op("sparseloom::_transpose");

}  // namespace

Transposed transposed(const Pattern& pattern) {
  if (is_plain(pattern.stored_crow())) {
    return transposed_for_kernel(checked("transpose", pattern));
  }
  const auto [crow, col, order] = transpose_op(pattern);
  return {Pattern::from_stored(crow, col, transposed_shape(pattern)), order};
}

Transposed transposed_for_kernel(const Pattern& pattern) {
  PatternCache* cache = PatternCache::of(pattern);
  const auto derive = [&] {
    const auto [crow, col, order] = launch_transpose(pattern);
    const Shape shape = transposed_shape(pattern);
    return Transposed{cache != nullptr ? PatternCache::adopt(crow, col, shape, cache->has_repeats())
                                       : Pattern::from_stored(crow, col, shape),
                      order};
  };
  return cache != nullptr ? cache->transposed(derive) : derive();
}

std::tuple<at::Tensor, at::Tensor> sort_into_groups(const at::Tensor& index, int64_t count) {
  const at::Tensor one_row = at::arange(2, index.options()) * index.numel();
  const auto [crow, col, order] =
      launch_transpose(Pattern::from_stored(one_row, index, {1, count}));
  return {crow, order};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<transpose_op, transpose_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA ") -> (Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
