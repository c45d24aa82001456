// What the layers gcn, sage and gat share.
#pragma once

#include <sparseloom/graph.h>

#include "training/model/layers/common.h"

namespace sparseloom::training {

/// Requires a graph and its nodes' rows, whose width this returns.
int64_t takes_graph_and_nodes(const LayerBuilder& layer);

/// A map without a bias to `heads` times "units". Without "units" the rows stay as they are, which
/// suits those of a table: that is a linear map already.
class NodeMap {
 public:
  NodeMap(LayerBuilder& layer, int64_t heads);

  int64_t units() const { return units_; }
  at::Tensor operator()(const at::Tensor& x) const { return map_ ? (*map_)(x) : x; }

 private:
  int64_t units_;
  std::optional<Linear> map_;
};

using Convolution = std::function<at::Tensor(const CSR& graph, const at::Tensor& x, bool training)>;

/// Puts the layer's "dropout" before `convolve`, and a bias and its "activation" after.
Forward graph_forward(LayerBuilder& layer, int64_t outputs, Convolution convolve);

}  // namespace sparseloom::training
