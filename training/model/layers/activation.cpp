#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// A function of each element, or of each stored value of a sparse matrix.
Forward build_activation(LayerBuilder& layer) {
  layer.takes_one();
  const Activation function = read_activation(layer["function"], "relu");
  return [=](const Values& inputs, bool /*training*/) -> Value { return inputs[0].map(function); };
}

const LayerType kActivationLayer("activation", build_activation, {"function"});

}  // namespace
}  // namespace sparseloom::training
