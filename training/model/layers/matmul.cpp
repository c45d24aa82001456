#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// A sparse matrix times a dense input, head by head.
Forward build_matmul(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kDense});
  return [](const Values& inputs, bool /*training*/) -> Value {
    return matmul(cast_like(*inputs[0].sparse, inputs[1].dense), inputs[1].dense);
  };
}

const LayerType kMatmulLayer("matmul", build_matmul);

}  // namespace
}  // namespace sparseloom::training
