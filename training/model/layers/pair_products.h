// The kernel behind DLRM's interaction.
#pragma once

#include <ATen/core/Tensor.h>

namespace sparseloom::training {

/// The inner product of each pair of fields, in the order (1, 0), (2, 0), (2, 1) and so on. Each
/// input is `[examples, ..., width]` of float32, and has a field for each of an example's vectors.
/// With `keep_first`, the first input's columns come before the products.
at::Tensor pair_products(at::TensorList inputs, bool keep_first);

}  // namespace sparseloom::training
