#pragma once

#include <ATen/core/Tensor.h>

namespace sparseloom {

/// DLRM's interaction: the inner product of each pair of fields, in the order (1, 0), (2, 0), (2,
/// 1) and so on. Each input is `[examples, ..., width]` of float32 or float64, and has a field for
/// each of an example's vectors. Unlike `bmm`, this neither stacks the inputs nor makes each pair
/// twice. With `keep_first`, the first input's columns come before the products.
/// It serves the trainer, so it is no registered op, and refuses a second derivative.
at::Tensor pair_products(at::TensorList inputs, bool keep_first = false);

}  // namespace sparseloom
