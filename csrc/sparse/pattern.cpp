#include "csrc/sparse/coalesce.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"

namespace sparseloom {
namespace {

// Copying comes first, so that what passes the check is what is kept.
std::tuple<at::Tensor, at::Tensor> copy_pattern_kernel(const Pattern& pattern) {
  at::Tensor crow = pattern.stored_crow().clone(at::MemoryFormat::Contiguous);
  at::Tensor col = pattern.stored_col().clone(at::MemoryFormat::Contiguous);
  if (!crow.is_meta()) {
    checked("Pattern", Pattern::from_stored(crow, col, pattern.sym_shape()), "", Repeats::Refused);
  }
  return {std::move(crow), std::move(col)};
}

const PatternOp<decltype(copy_pattern_kernel)> copy_pattern_op("sparseloom::_copy_pattern");

}  // namespace

Pattern Pattern::from_symint(const at::Tensor& crow, const at::Tensor& col,
                             c10::SymIntArrayRef shape) {
  auto [own_crow, own_col] = copy_pattern_op(from_stored(crow, col, shape));
  return is_plain(own_crow) ? PatternCache::adopt(own_crow, own_col, shape)
                            : from_stored(std::move(own_crow), std::move(own_col), shape);
}

Pattern Pattern::from_stored(at::Tensor crow, at::Tensor col, c10::SymIntArrayRef shape,
                             at::Tensor edge_order) {
  check_crow_and_col("Pattern", "", crow, col, shape);
  Pattern pattern;
  pattern.crow_ = std::move(crow);
  pattern.col_ = std::move(col);
  pattern.shape_.assign(shape.begin(), shape.end());
  pattern.edge_order_ = std::move(edge_order);
  return pattern;
}

bool Pattern::has_repeats() const {
  const PatternCache* cache = is_plain(*this) ? PatternCache::of(*this) : nullptr;
  return cache != nullptr && cache->has_repeats();
}

at::Tensor Pattern::indices() const {
  const at::Tensor rows = entry_rows({"Pattern", "crow"}, crow_, sym_nnz());
  const at::Tensor columns = col_.to(at::kLong);
  if (!is_batched()) {
    return at::stack({rows, columns});
  }
  const at::Tensor batches = rows.div(sym_rows(), "floor");
  return at::stack({batches, rows - batches * sym_rows(), columns});
}

Pattern Pattern::to(at::Device device) const {
  const at::Tensor crow = crow_.to(device);
  if (crow.is_same(crow_)) {
    return *this;
  }
  Pattern moved = has_repeats() ? sort_entries({"to", "indices"},
                                               indices().to(device, col_.scalar_type()), shape_)
                                      .pattern
                                : from_symint(crow, col_.to(device), shape_);
  moved.edge_order_ = edge_order_.defined() ? edge_order_.to(device) : edge_order_;
  return moved;
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<copy_pattern_op, copy_pattern_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA ") -> (Tensor, Tensor)");
}

}  // namespace sparseloom
