#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Linear maps with an activation and dropout between them.
Forward build_mlp(LayerBuilder& layer) {
  int64_t width = layer.takes_rows();
  std::vector<Linear> maps;
  for (const Node& units : layer["units"].required().one_or_more()) {
    const int64_t outputs = layer.width(units);
    maps.emplace_back(layer, concat(maps.size(), "."), width, outputs);
    width = outputs;
  }
  if (maps.empty()) {
    layer["units"].fail("must give at least one width");
  }
  const Activation activation = read_activation(layer["activation"], "relu");
  const Activation last_activation = read_activation(layer["last_activation"], "none");
  const double rate = read_dropout(layer["dropout"]);

  return [=](const Values& inputs, bool training) -> Value {
    return inputs[0].map([&](at::Tensor x) {
      for (size_t i = 0; i + 1 < maps.size(); ++i) {
        x = apply_dropout(maps[i](x, activation), rate, training);
      }
      return maps.back()(x, last_activation);
    });
  };
}

const LayerType kMlpLayer("mlp", build_mlp, {"units", "activation", "last_activation", "dropout"});

}  // namespace
}  // namespace sparseloom::training
