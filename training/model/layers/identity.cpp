#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The identity matrix of a sparse input's size: a loop at each node.
Forward build_identity(LayerBuilder& layer) {
  layer.takes({Kind::kSparse});
  // The same pattern at every step lets unions with it replay their plans.
  return [eye = std::optional<CSR>()](const Values& inputs, bool /*training*/) mutable -> Value {
    const CSR& like = *inputs[0].sparse;
    if (!eye || eye->shape() != like.shape()) {
      eye = CSR::eye(like.shape()[0], like.values().options());
    }
    return *eye;
  };
}

const LayerType kIdentityLayer("identity", build_identity);

}  // namespace
}  // namespace sparseloom::training
