#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The maximum of two sparse matrices, on the union of their patterns.
Forward build_maximum(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kSparse});
  return [](const Values& inputs, bool /*training*/) -> Value {
    const CSR& a = *inputs[0].sparse;
    return maximum(a, cast_like(*inputs[1].sparse, a.values()));
  };
}

const LayerType kMaximumLayer("maximum", build_maximum);

}  // namespace
}  // namespace sparseloom::training
