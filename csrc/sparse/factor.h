// Numbers that values are multiplied by: `b` in mul, `alpha` and `beta` in add.
#pragma once

#include "csrc/sparse/operands.h"

namespace sparseloom {

/// As in torch, a tensor with no dimensions is a plain number, of any real dtype and maybe on the
/// CPU. Others must not be floats of another precision than `values` or their math type.
void check_factor(const Subject& subject, const at::Tensor& factor, const at::Tensor& values);

/// In the math type and on the device of `values`. Integer values refuse a fractional factor.
at::Tensor factor_for(const Subject& subject, const at::Tensor& factor, const at::Tensor& values);
at::Tensor factor_for(const Subject& subject, const at::Scalar& factor, const at::Tensor& values);

/// A gradient of the math type, in the form of its factor.
at::Tensor like_factor(const at::Tensor& grad, const at::Tensor& factor);

}  // namespace sparseloom
