#pragma once

#include "csrc/sparse/operands.h"

namespace sparseloom {

/// `[B?, length, *heads]`: the sum of each row or each column, in the dtype of `values`.
at::Tensor sum_for_each(const Pattern& pattern, const at::Tensor& values, Axis axis);

}  // namespace sparseloom
