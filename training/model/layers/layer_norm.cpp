#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

Forward build_layer_norm(LayerBuilder& layer) {
  const LayerNorm norm(layer, "", layer.takes_rows());
  return [=](const Values& inputs, bool /*training*/) -> Value { return inputs[0].map(norm); };
}

const LayerType kLayerNormLayer("layer_norm", build_layer_norm);

}  // namespace
}  // namespace sparseloom::training
