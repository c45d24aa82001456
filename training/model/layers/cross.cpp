#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// DCN-v2's cross network: `x = x0 * (W x + b) + x`, `depth` times. With `rank`, `W` has that rank.
Forward build_cross(LayerBuilder& layer) {
  const int64_t width = layer.takes_rows();
  const int64_t depth = layer["depth"].integer_or(2, 1, 64);
  const int64_t rank = layer["rank"].integer_or(0, 1, LayerBuilder::kMaxWidth);
  std::vector<Linear> down;
  std::vector<Linear> up;
  for (int64_t i = 0; i < depth; ++i) {
    if (rank > 0) {
      down.emplace_back(layer, concat(i, ".down."), width, rank, /*has_bias=*/false);
    }
    up.emplace_back(layer, concat(i, "."), rank > 0 ? rank : width, width);
  }
  return [=](const Values& inputs, bool /*training*/) -> Value {
    return inputs[0].map([&](const at::Tensor& first) {
      at::Tensor x = first;
      for (int64_t i = 0; i < depth; ++i) {
        x = x + first * up[i](rank > 0 ? down[i](x) : x);
      }
      return x;
    });
  };
}

const LayerType kCrossLayer("cross", build_cross, {"depth", "rank"});

}  // namespace
}  // namespace sparseloom::training
