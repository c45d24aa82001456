#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Zeroes elements, or the stored values of a sparse matrix, and scales up the others.
Forward build_dropout(LayerBuilder& layer) {
  layer.takes_one();
  const double rate = read_dropout(layer["rate"].required());
  return [=](const Values& inputs, bool training) -> Value {
    return inputs[0].map([&](const at::Tensor& x) { return apply_dropout(x, rate, training); });
  };
}

const LayerType kDropoutLayer("dropout", build_dropout, {"rate"});

}  // namespace
}  // namespace sparseloom::training
