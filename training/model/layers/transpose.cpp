#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Reverses the edges of a sparse matrix.
Forward build_transpose(LayerBuilder& layer) {
  layer.takes({Kind::kSparse});
  return [](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].sparse->transpose();
  };
}

const LayerType kTransposeLayer("transpose", build_transpose);

}  // namespace
}  // namespace sparseloom::training
