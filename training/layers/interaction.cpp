#include "training/layers/common.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxFields = 256;
/// Training and validation each have a full and a last batch.
constexpr size_t kKeptPatterns = 4;

/// A batch of `fields x fields` matrices with their entries below the diagonal.
Pattern lower_triangles(int64_t batch, int64_t fields, at::Device device) {
  const at::Tensor col = at::tril_indices(fields, fields, -1, at::kLong)[1];
  const at::Tensor lengths = at::arange(fields, at::kLong).repeat(batch);
  const at::Tensor crow = at::constant_pad_nd(lengths.cumsum(0), {1, 0});
  const at::ScalarType type = batch * col.size(0) <= INT32_MAX ? at::kInt : at::kLong;
  return {crow.to(device, type), col.to(device, type).repeat(batch), {batch, fields, fields}};
}

/// DLRM's interaction: the inner product of each pair of inputs, as one column.
Forward build_interaction(LayerBuilder& layer) {
  takes_fields(layer);
  if (stack_fields(layer.inputs()).size(1) > kMaxFields) {
    layer.refuse_inputs(concat("takes at most ", kMaxFields, " vectors"));
  }
  return [patterns = std::map<int64_t, Pattern>()](const Values& inputs,
                                                   bool /*training*/) mutable -> Value {
    const at::Tensor fields = stack_fields(inputs);
    const int64_t batch = fields.size(0);
    if (!patterns.contains(batch)) {
      if (patterns.size() == kKeptPatterns) {
        patterns.erase(patterns.begin());
      }
      patterns.emplace(batch, lower_triangles(batch, fields.size(1), fields.device()));
    }
    return sampled_matmul(patterns.at(batch), fields, fields).values().view({batch, -1});
  };
}

const LayerType kInteractionLayer("interaction", build_interaction);

}  // namespace
}  // namespace sparseloom::training
