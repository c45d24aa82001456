// What several layers share.
#pragma once

#include "training/model/layer.h"

namespace sparseloom::training {

struct Activation {
  std::function<at::Tensor(const at::Tensor&)> function;
  bool is_relu = false;

  at::Tensor operator()(const at::Tensor& x) const { return function(x); }
};

Activation read_activation(const Node& name, const std::string& fallback);

/// `x W^T + b` on the last dimension.
class Linear {
 public:
  Linear(LayerBuilder& layer, const std::string& name, int64_t inputs, int64_t outputs,
         bool has_bias = true);
  at::Tensor operator()(const at::Tensor& x) const;
  at::Tensor operator()(const at::Tensor& x, const Activation& then) const {
    return then.is_relu ? (*this)(x).relu_() : then((*this)(x));
  }

 private:
  Parameter weight_;
  Parameter bias_;
};

/// Standardises each row in float32, then applies a learned gain and bias.
class LayerNorm {
 public:
  LayerNorm(LayerBuilder& layer, const std::string& name, int64_t width)
      : gain_(layer.parameter(name + "gain", {width}, 1)),
        bias_(layer.parameter(name + "bias", {width}, 0)) {}
  at::Tensor operator()(const at::Tensor& x) const {
    return at::layer_norm(x.to(at::kFloat), gain_->sizes(), *gain_, *bias_);
  }

 private:
  Parameter gain_;
  Parameter bias_;
};

/// The dense inputs, which have one width, as `[rows, fields, width]`. A sequence is many fields.
at::Tensor stack_fields(const Values& inputs);
void takes_fields(const LayerBuilder& layer);

/// The matrix with values of the dtype of `other`, from which autocast may have parted them.
CSR cast_like(const CSR& matrix, const at::Tensor& other);

}  // namespace sparseloom::training
