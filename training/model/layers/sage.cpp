#include "training/model/layers/graph_layer.h"

namespace sparseloom::training {
namespace {

/// A map of each node's own row, plus another of its neighbours' rows, reduced.
Forward build_sage(LayerBuilder& layer) {
  const int64_t width = takes_graph_and_nodes(layer);
  const int64_t units = layer.width(layer["units"]);
  const std::string name = layer["reduce"].choice_or("mean", {"sum", "mean", "max", "min"});
  const Reduce reduce = name == "sum"    ? Reduce::Sum
                        : name == "mean" ? Reduce::Mean
                        : name == "max"  ? Reduce::Max
                                         : Reduce::Min;
  const Linear own(layer, "own.", width, units, /*has_bias=*/false);
  const Linear neighbours(layer, "neighbours.", width, units, /*has_bias=*/false);
  return graph_forward(layer, units, [=](const CSR& graph, const at::Tensor& x, bool) {
    return own(x) + neighbours(aggregate(graph.pattern(), {x}, reduce));
  });
}

const LayerType kSageLayer("sage", build_sage, {"units", "reduce", "activation", "dropout"});

}  // namespace
}  // namespace sparseloom::training
