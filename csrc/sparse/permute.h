// Reorders entries by a permutation that one of our sorts made, and that is not checked again.
#pragma once

#include <ATen/core/Tensor.h>

namespace sparseloom {

/// `values[order]`, whose gradient needs no sum.
at::Tensor permute(const at::Tensor& values, const at::Tensor& order);

/// `values[rows]` for some checked rows, inside a kernel.
at::Tensor gather_rows(const at::Tensor& values, const at::Tensor& rows);

/// The inverse of `permute`.
at::Tensor unpermute(const at::Tensor& values, const at::Tensor& order);

}  // namespace sparseloom
