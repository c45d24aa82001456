#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// `alpha * a + beta * b`, for two sparse matrices or two dense inputs.
Forward build_add(LayerBuilder& layer) {
  const Kind kind = layer.inputs()[0].sparse ? Kind::kSparse : Kind::kDense;
  layer.takes({kind, kind});
  if (kind == Kind::kDense) {
    layer.takes_equal_shapes();
  }
  const double alpha = layer["alpha"].number_or(1);
  const double beta = layer["beta"].number_or(1);
  return [=](const Values& inputs, bool /*training*/) -> Value {
    if (kind == Kind::kDense) {
      return at::add(alpha * inputs[0].dense, inputs[1].dense, beta);
    }
    const CSR& a = *inputs[0].sparse;
    return add(a, cast_like(*inputs[1].sparse, a.values()), alpha, beta);
  };
}

const LayerType kAddLayer("add", build_add, {"alpha", "beta"});

}  // namespace
}  // namespace sparseloom::training
