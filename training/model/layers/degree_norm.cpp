#include "training/model/layers/graph_layer.h"

namespace sparseloom::training {
namespace {

/// `D^-1/2 A D^-1/2`, or `D^-1 A` by rows, where `D` holds the sums of the rows of `A`. A node
/// whose sum is not positive gets zeros.
Forward build_degree_norm(LayerBuilder& layer) {
  layer.takes({Kind::kSparse});
  if (layer.inputs()[0].sparse->values().dim() > 1) {
    layer.refuse_inputs("takes a matrix without heads");
  }
  const bool is_symmetric =
      layer["mode"].choice_or("symmetric", {"symmetric", "rows"}) == "symmetric";
  return [=](const Values& inputs, bool /*training*/) -> Value {
    const CSR& a = *inputs[0].sparse;
    if (is_symmetric) {
      return normalize_by_degrees(a);
    }
    const at::Tensor degree = sum(a, -1);
    return mul(a, degree.masked_fill(degree <= 0, INFINITY).reciprocal().unsqueeze(1));
  };
}

const LayerType kDegreeNormLayer("degree_norm", build_degree_norm, {"mode"});

}  // namespace
}  // namespace sparseloom::training
