#pragma once

#include <ATen/core/Tensor.h>
#include <sparseloom/detail/macros.h>

namespace SPARSELOOM_API sparseloom {

using Shape = c10::SmallVector<c10::SymInt, 5>;

/// Where a sparse matrix, or a batch of them, has entries.
///
/// A pattern is immutable and cheap to copy. It checks its indices once, and keeps its transpose
/// and the plans of its latest unions and products for as long as any copy lives. One that is made
/// from edges may have several entries at one place, and remembers the order of the edges.
class Pattern {
 public:
  /// Copies and checks flat CSR indices. `shape` is (M, N) or (B, M, N), `crow` has `B * M + 1`
  /// offsets, and `col` increases within each row.
  Pattern(const at::Tensor& crow, const at::Tensor& col, at::IntArrayRef shape)
      : Pattern(from_symint(crow, col, c10::fromIntArrayRefSlow(shape))) {}
  static Pattern from_symint(const at::Tensor& crow, const at::Tensor& col,
                             c10::SymIntArrayRef shape);

  /// The pattern whose `stored_crow()` and `stored_col()` these are, for passing patterns through
  /// ops as tensors. Other tensors work too, but every op then checks them and keeps nothing.
  static Pattern from_stored(at::Tensor crow, at::Tensor col, c10::SymIntArrayRef shape,
                             at::Tensor edge_order = {});

  /// Copies, since writing to the pattern's own indices would void its checks.
  at::Tensor crow() const { return crow_.clone(); }
  at::Tensor col() const { return col_.clone(); }
  const at::Tensor& stored_crow() const { return crow_; }
  const at::Tensor& stored_col() const { return col_; }

  /// Which edge each entry is, as int64; undefined if the pattern was not made from edges.
  const at::Tensor& edge_order() const { return edge_order_; }
  /// Whether a place is known to have several entries.
  bool has_repeats() const;

  /// The int64 coordinates of the entries, `[rank, nnz]`.
  at::Tensor indices() const;

  at::IntArrayRef shape() const { return C10_AS_INTARRAYREF_SLOW(shape_); }
  c10::SymIntArrayRef sym_shape() const { return shape_; }
  int64_t nnz() const { return col_.size(0); }
  c10::SymInt sym_nnz() const { return col_.sym_size(0); }
  c10::SymInt sym_batch() const { return is_batched() ? shape_[0] : c10::SymInt(1); }
  const c10::SymInt& sym_rows() const { return shape_[shape_.size() - 2]; }
  const c10::SymInt& sym_columns() const { return shape_.back(); }
  bool is_batched() const { return shape_.size() == 3; }
  at::Device device() const { return col_.device(); }

  Pattern to(at::Device device) const;

 private:
  Pattern() = default;

  at::Tensor crow_;
  at::Tensor col_;
  Shape shape_;
  at::Tensor edge_order_;
};

}  // namespace SPARSELOOM_API sparseloom
