#include "training/model/layers/common.h"
#include "training/model/layers/pair_products.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxFields = 256;

/// DLRM's interaction: the inner product of each pair of inputs, as one column.
Forward build_interaction(LayerBuilder& layer) {
  takes_fields(layer);
  if (stack_fields(layer.inputs()).size(1) > kMaxFields) {
    layer.refuse_inputs(concat("takes at most ", kMaxFields, " vectors"));
  }
  const bool keep_first = layer["keep_first"].boolean_or(false);
  return [=](const Values& inputs, bool /*training*/) -> Value {
    std::vector<at::Tensor> fields;
    fields.reserve(inputs.size());
    for (const Value& input : inputs) {
      fields.push_back(input.dense.to(at::kFloat));
    }
    return pair_products(fields, keep_first);
  };
}

const LayerType kInteractionLayer("interaction", build_interaction, {"keep_first"});

}  // namespace
}  // namespace sparseloom::training
