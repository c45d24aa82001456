#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// From `[rows, heads, width]` to the heads side by side, or to their mean.
Forward build_merge_heads(LayerBuilder& layer) {
  layer.takes_rows();
  if (layer.inputs()[0].dense.dim() != 3) {
    layer.refuse_inputs("takes [rows, heads, width]");
  }
  const bool averages = layer["mode"].choice_or("concat", {"concat", "mean"}) == "mean";
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([&](const at::Tensor& x) { return averages ? x.mean(1) : x.flatten(1); });
  };
}

const LayerType kMergeHeadsLayer("merge_heads", build_merge_heads, {"mode"});

}  // namespace
}  // namespace sparseloom::training
