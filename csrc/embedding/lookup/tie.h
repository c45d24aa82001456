// The autograd Function behind both tpu_embedding_activations and the Embedding module.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace sparseloom {

/// Makes activations, and later receives their gradients.
class ActivationSource : public torch::CustomClassHolder {
 public:
  /// Fresh tensors, so that they may be changed in place. `input` may be undefined.
  virtual std::vector<at::Tensor> produce(const at::Tensor& variable, const at::Tensor& input) = 0;

  /// Returns the variable's gradient. That of an activation which the loss left out is undefined.
  virtual at::Tensor receive(const at::Tensor& variable,
                             const std::vector<at::Tensor>& gradients) = 0;
};

/// The source's activations, tied to `variable` so that backward visits the source. If there is an
/// `input`, the first activation is a copy of it.
std::vector<at::Tensor> tie(const at::Tensor& variable, const std::optional<at::Tensor>& input,
                            c10::intrusive_ptr<ActivationSource> source);

}  // namespace sparseloom
