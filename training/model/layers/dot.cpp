#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The inner product of two inputs, row by row.
Forward build_dot(LayerBuilder& layer) {
  layer.takes({Kind::kDense, Kind::kDense});
  layer.takes_equal_shapes();
  return [](const Values& inputs, bool /*training*/) -> Value {
    return (inputs[0].dense * inputs[1].dense).sum(-1, /*keepdim=*/true);
  };
}

const LayerType kDotLayer("dot", build_dot);

}  // namespace
}  // namespace sparseloom::training
