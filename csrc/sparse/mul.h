#pragma once

#include <sparseloom/csr.h>

namespace sparseloom {

/// `b` with as many dimensions as `shape`, once it is known to broadcast to it.
at::Tensor aligned_factor(const at::Tensor& b, c10::SymIntArrayRef shape, const at::Tensor& values);

/// Multiplies each entry by the element of the aligned `b` at its `[rank, nnz]` coordinates.
at::Tensor mul_at(const at::Tensor& values, const at::Tensor& indices, const at::Tensor& b);

/// The products of the values at two lists of positions.
at::Tensor mul_pairs(const at::Tensor& a_values, const at::Tensor& a_positions,
                     const at::Tensor& b_values, const at::Tensor& b_positions);

}  // namespace sparseloom
