#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// `q[i] . k[j]` at each entry (i, j) of a sparse matrix, for the inputs matrix, q and k.
Forward build_sampled_matmul(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kDense, Kind::kDense});
  return [](const Values& inputs, bool /*training*/) -> Value {
    const at::Tensor& q = inputs[1].dense;
    return sampled_matmul(*inputs[0].sparse, q, inputs[2].dense.to(q.scalar_type()));
  };
}

const LayerType kSampledMatmulLayer("sampled_matmul", build_sampled_matmul);

}  // namespace
}  // namespace sparseloom::training
