#include "training/model/layers/graph_layer.h"

namespace sparseloom::training {
namespace {

/// `D^-1/2 A D^-1/2 X W`, where `A` gets a loop of weight 1 at each node that has none.
Forward build_gcn(LayerBuilder& layer) {
  const NodeMap map(layer, /*heads=*/1);
  return graph_forward(layer, map.units(), [=](const CSR& graph, const at::Tensor& x, bool) {
    const at::Tensor mapped = map(x);
    return matmul(cast_like(normalize_by_degrees(with_self_loops(graph, 1)), mapped), mapped);
  });
}

const LayerType kGcnLayer("gcn", build_gcn, {"units", "activation", "dropout"});

}  // namespace
}  // namespace sparseloom::training
