#pragma once

#include <sparseloom/pattern.h>

namespace sparseloom {

/// `A @ x`, or `A^T @ x`, where `values` and `x` have the same heads.
at::Tensor matmul(const Pattern& pattern, const at::Tensor& values, const at::Tensor& x,
                  bool transpose);

}  // namespace sparseloom
