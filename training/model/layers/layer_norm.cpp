#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Standardises each row, then applies a learned gain and bias.
Forward build_layer_norm(LayerBuilder& layer) {
  const int64_t width = layer.takes_rows();
  const Parameter gain = layer.parameter("gain", {width}, 1);
  const Parameter bias = layer.parameter("bias", {width}, 0);
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([&](const at::Tensor& x) {
      return at::layer_norm(x.to(at::kFloat), {width}, *gain, *bias);
    });
  };
}

const LayerType kLayerNormLayer("layer_norm", build_layer_norm);

}  // namespace
}  // namespace sparseloom::training
