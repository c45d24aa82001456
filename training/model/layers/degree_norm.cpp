#include "training/model/layers/common.h"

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
    const at::Tensor degree = sum(a, -1);
    const at::Tensor safe = degree.masked_fill(degree <= 0, INFINITY);
    const at::Tensor scale = is_symmetric ? safe.rsqrt() : safe.reciprocal();
    const CSR by_rows = mul(a, scale.unsqueeze(1));
    return is_symmetric ? mul(by_rows, scale.unsqueeze(0)) : by_rows;
  };
}

const LayerType kDegreeNormLayer("degree_norm", build_degree_norm, {"mode"});

}  // namespace
}  // namespace sparseloom::training
