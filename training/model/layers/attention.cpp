#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Pools a bag's rows with the weights `softmax(scale * query . row)`. An empty bag gives zeros.
/// With `project`, or when the widths differ, the query first goes through a learned matrix.
Forward build_attention(LayerBuilder& layer) {
  layer.takes({Kind::kDense, Kind::kBag});
  const int64_t query_width = layer.inputs()[0].dense.size(-1);
  const int64_t width = layer.inputs()[1].dense.size(-1);
  const int64_t heads = layer["heads"].integer_or(1, 1, width);
  if (width % heads != 0) {
    layer["heads"].fail("must divide the bag's width of ", width, ", but is ", heads);
  }
  const double scale = layer["scale"].number_or(std::sqrt(1.0 * heads / width));
  std::optional<Linear> project;
  if (layer["project"].boolean_or(query_width != width)) {
    project.emplace(layer, "query.", query_width, width);
  }

  return [=](const Values& inputs, bool /*training*/) -> Value {
    const at::Tensor rows = inputs[1].dense.unflatten(-1, {heads, width / heads});
    const at::Tensor query = (project ? (*project)(inputs[0].dense) : inputs[0].dense)
                                 .unflatten(-1, {heads, width / heads})
                                 .to(rows.scalar_type());
    const CSR weights = softmax(mul(sampled_matmul(*inputs[1].sparse, query, rows), scale));
    return matmul(weights, rows).flatten(-2);
  };
}

const LayerType kAttentionLayer("attention", build_attention, {"heads", "scale", "project"});

}  // namespace
}  // namespace sparseloom::training
