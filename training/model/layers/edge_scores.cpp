#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// GAT's scores: `a . x[i] + b . x[j]` at each entry (i, j), with a learned `a` and `b` for each
/// head.
Forward build_edge_scores(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kDense});
  const at::IntArrayRef sizes = layer.inputs()[1].dense.sizes().slice(1);
  if (sizes.size() > 2) {
    layer.refuse_inputs("takes nodes of shape [rows, heads?, width]");
  }
  const int64_t heads = sizes.size() == 2 ? sizes[0] : 1;
  const Parameter target = layer.random_parameter("target", sizes, heads);
  const Parameter source = layer.random_parameter("source", sizes, heads);
  return [=](const Values& inputs, bool /*training*/) -> Value {
    const at::Tensor& x = inputs[1].dense;
    return edge_scores(*inputs[0].sparse, (x * *target).sum(-1), (x * *source).sum(-1));
  };
}

const LayerType kEdgeScoresLayer("edge_scores", build_edge_scores);

}  // namespace
}  // namespace sparseloom::training
