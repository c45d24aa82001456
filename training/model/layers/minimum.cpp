#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The minimum of two sparse matrices, on the union of their patterns.
Forward build_minimum(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kSparse});
  return [](const Values& inputs, bool /*training*/) -> Value {
    const CSR& a = *inputs[0].sparse;
    return minimum(a, cast_like(*inputs[1].sparse, a.values()));
  };
}

const LayerType kMinimumLayer("minimum", build_minimum);

}  // namespace
}  // namespace sparseloom::training
