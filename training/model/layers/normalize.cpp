#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Scales each row to length 1.
Forward build_normalize(LayerBuilder& layer) {
  layer.takes_rows();
  return [](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([](const at::Tensor& x) {
      return x * ((x * x).sum(-1, /*keepdim=*/true) + 1e-12).rsqrt();
    });
  };
}

const LayerType kNormalizeLayer("normalize", build_normalize);

}  // namespace
}  // namespace sparseloom::training
