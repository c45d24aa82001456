#pragma once

#include <ATen/core/Tensor.h>

namespace sparseloom {

/// The softmax, or with `log` its logarithm, of the values within each pair of offsets.
at::Tensor row_softmax(const at::Tensor& crow, const at::Tensor& values, bool log);

}  // namespace sparseloom
