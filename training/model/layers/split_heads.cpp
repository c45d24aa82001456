#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// From `[rows, width]` to `[rows, heads, width / heads]`.
Forward build_split_heads(LayerBuilder& layer) {
  const int64_t width = layer.takes_rows();
  const int64_t heads = layer["heads"].integer(1, width);
  if (width % heads != 0) {
    layer["heads"].fail("must divide the input's width of ", width, ", but is ", heads);
  }
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map(
        [&](const at::Tensor& x) { return x.unflatten(-1, {heads, width / heads}); });
  };
}

const LayerType kSplitHeadsLayer("split_heads", build_split_heads, {"heads"});

}  // namespace
}  // namespace sparseloom::training
