#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The inputs side by side, each flattened to one row for each example.
Forward build_concat(LayerBuilder& layer) {
  layer.takes_dense(1);
  return [](const Values& inputs, bool /*training*/) -> Value {
    std::vector<at::Tensor> rows;
    rows.reserve(inputs.size());
    for (const Value& input : inputs) {
      rows.push_back(input.dense.flatten(1));
    }
    return at::cat(rows, 1);
  };
}

const LayerType kConcatLayer("concat", build_concat);

}  // namespace
}  // namespace sparseloom::training
