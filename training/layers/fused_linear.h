// A linear map whose matrix stays in the cache, which is most of them in a recommender.
#pragma once

#include <ATen/core/Tensor.h>

namespace sparseloom::training {

/// Whether `fused_linear` takes these, and is faster than `at::linear` on them.
bool suits_fused_linear(const at::Tensor& x, const at::Tensor& weight);

/// `x W^T + b` on the last dimension, followed by ReLU if `rectifies`. `bias` may be undefined.
at::Tensor fused_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                        bool rectifies);

}  // namespace sparseloom::training
