#include "training/model/layers/graph_layer.h"

namespace sparseloom::training {
namespace {

constexpr double kGatSlope = 0.2;

/// For each head, a mean of a node's mapped row and its neighbours', with learned weights.
Forward build_gat(LayerBuilder& layer) {
  const int64_t heads = layer["heads"].integer_or(1, 1, LayerBuilder::kMaxWidth);
  const NodeMap map(layer, heads);
  const bool joins = layer["merge"].choice_or("concat", {"concat", "mean"}) == "concat";
  const double rate = read_dropout(layer["attention_dropout"]);
  const Parameter target = layer.random_parameter("target", {heads, map.units()}, heads);
  const Parameter source = layer.random_parameter("source", {heads, map.units()}, heads);
  const auto attend = [=](const CSR& graph, const at::Tensor& x, bool training) {
    const at::Tensor rows = map(x).unflatten(-1, {heads, map.units()});
    const CSR weights =
        graph_attention_weights(with_self_loops(graph.pattern()).pattern, (rows * *target).sum(-1),
                                (rows * *source).sum(-1), kGatSlope);
    const CSR thinned = weights.with_values(apply_dropout(weights.values(), rate, training));
    const at::Tensor out = matmul(cast_like(thinned, rows), rows);
    return joins ? out.flatten(1) : out.mean(1);
  };
  return graph_forward(layer, map.units() * (joins ? heads : 1), attend);
}

const LayerType kGatLayer("gat", build_gat,
                          {"units", "heads", "merge", "attention_dropout", "activation",
                           "dropout"});

}  // namespace
}  // namespace sparseloom::training
