#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Adds a learned vector.
Forward build_bias(LayerBuilder& layer) {
  const int64_t width = layer.takes_rows();
  const Parameter bias = layer.parameter("bias", {width}, layer["initial"].number_or(0));
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([&](const at::Tensor& x) { return x + *bias; });
  };
}

const LayerType kBiasLayer("bias", build_bias, {"initial"});

}  // namespace
}  // namespace sparseloom::training
