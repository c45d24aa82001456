#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The factorisation machine's term: the sum of the inner products of all pairs of inputs.
Forward build_fm(LayerBuilder& layer) {
  takes_fields(layer);
  return [](const Values& inputs, bool /*training*/) -> Value {
    const at::Tensor fields = stack_fields(inputs);
    const at::Tensor total = fields.sum(1);
    return 0.5 * (total * total - (fields * fields).sum(1)).sum(1, /*keepdim=*/true);
  };
}

const LayerType kFmLayer("fm", build_fm);

}  // namespace
}  // namespace sparseloom::training
