#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// `x W^T + b`; with `heads`, that many maps, which give `[rows, heads, units]`.
Forward build_linear(LayerBuilder& layer) {
  const int64_t width = layer.takes_rows();
  const int64_t units = layer.width(layer["units"]);
  const int64_t heads = layer["heads"].integer_or(0, 1, LayerBuilder::kMaxWidth);
  const Linear map(layer, "", width, units * std::max<int64_t>(heads, 1),
                   layer["bias"].boolean_or(true));
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([&](const at::Tensor& x) {
      return heads > 0 ? map(x).unflatten(-1, {heads, units}) : map(x);
    });
  };
}

const LayerType kLinearLayer("linear", build_linear, {"units", "heads", "bias"});

}  // namespace
}  // namespace sparseloom::training
