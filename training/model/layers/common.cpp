#include "training/model/layers/common.h"

namespace sparseloom::training {

Linear::Linear(LayerBuilder& layer, const std::string& name, int64_t inputs, int64_t outputs,
               bool has_bias)
    : weight_(layer.random_parameter(name + "matrix", {outputs, inputs}, outputs)),
      bias_(has_bias ? layer.parameter(name + "bias", {outputs}, 0) : nullptr) {}

at::Tensor Linear::operator()(const at::Tensor& x) const {
  return at::linear(x, *weight_, bias_ ? *bias_ : at::Tensor());
}

Activation read_activation(const Node& name, const std::string& fallback) {
  using Tensor = const at::Tensor&;
  const std::map<std::string, decltype(Activation::function)> functions = {
      {"none", [](Tensor x) { return x; }},
      {"relu", [](Tensor x) { return at::relu(x); }},
      {"leaky_relu", [](Tensor x) { return at::leaky_relu(x, 0.2); }},
      {"elu", [](Tensor x) { return at::elu(x); }},
      {"gelu", [](Tensor x) { return at::gelu(x); }},
      {"silu", [](Tensor x) { return at::silu(x); }},
      {"tanh", [](Tensor x) { return at::tanh(x); }},
      {"sigmoid", [](Tensor x) { return at::sigmoid(x); }}};
  Node::Names names;
  for (const auto& entry : functions) {
    names.push_back(entry.first);
  }
  const std::string chosen = name.choice_or(fallback, names);
  return {functions.at(chosen), chosen == "relu"};
}

at::Tensor stack_fields(const Values& inputs) {
  std::vector<at::Tensor> fields;
  fields.reserve(inputs.size());
  for (const Value& input : inputs) {
    fields.push_back(input.dense.flatten(1));
  }
  return at::cat(fields, 1).unflatten(1, {-1, inputs[0].dense.size(-1)});
}

void takes_fields(const LayerBuilder& layer) {
  layer.takes_dense(1);
  for (const Value& input : layer.inputs()) {
    if (input.dense.size(-1) != layer.inputs()[0].dense.size(-1)) {
      layer.refuse_inputs("takes inputs of one width");
    }
  }
  if (stack_fields(layer.inputs()).size(1) < 2) {
    layer.refuse_inputs("takes 2 or more dense inputs");
  }
}

CSR cast_like(const CSR& matrix, const at::Tensor& other) {
  return matrix.values().dtype() == other.dtype() ? matrix : matrix.to(other.scalar_type());
}

}  // namespace sparseloom::training
