#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Over the stored entries of each of a sparse matrix's rows or columns, or along dense rows.
Forward build_softmax(LayerBuilder& layer) {
  layer.takes_one();
  const bool by_column = layer["over"].choice_or("rows", {"rows", "columns"}) == "columns";
  if (by_column) {
    layer.takes({Kind::kSparse});
  }
  return [=](const Values& inputs, bool /*training*/) -> Value {
    if (inputs[0].kind() == Kind::kSparse) {
      return softmax(*inputs[0].sparse, by_column ? -2 : -1);
    }
    return inputs[0].map([](const at::Tensor& x) { return at::softmax(x, -1); });
  };
}

const LayerType kSoftmaxLayer("softmax", build_softmax, {"over"});

}  // namespace
}  // namespace sparseloom::training
