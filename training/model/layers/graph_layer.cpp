#include "training/model/layers/graph_layer.h"

namespace sparseloom::training {

int64_t takes_graph_and_nodes(const LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kDense});
  if (layer.inputs()[0].sparse->values().dim() > 1 || layer.inputs()[1].dense.dim() > 2) {
    layer.refuse_inputs("takes inputs without heads");
  }
  return layer.inputs()[1].dense.size(-1);
}

NodeMap::NodeMap(LayerBuilder& layer, int64_t heads) {
  const int64_t width = takes_graph_and_nodes(layer);
  units_ = layer["units"] ? layer.width(layer["units"]) : width / heads;
  if (layer["units"]) {
    map_.emplace(layer, "", width, heads * units_, /*has_bias=*/false);
  } else if (width % heads != 0) {
    layer["heads"].fail("must divide the input's width of ", width, " if there are no units");
  }
}

Forward graph_forward(LayerBuilder& layer, int64_t outputs, Convolution convolve) {
  const double rate = read_dropout(layer["dropout"]);
  const Activation activation = read_activation(layer["activation"], "none");
  const Parameter bias = layer.parameter("bias", {outputs}, 0);
  return [=, convolve = std::move(convolve)](const Values& inputs, bool training) -> Value {
    const at::Tensor x = apply_dropout(inputs[1].dense, rate, training);
    return activation(convolve(*inputs[0].sparse, x, training) + *bias);
  };
}

}  // namespace sparseloom::training
