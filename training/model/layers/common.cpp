#include "training/model/layers/common.h"

#include "training/layers/fused_linear.h"

namespace sparseloom::training {

Linear::Linear(LayerBuilder& layer, const std::string& name, int64_t inputs, int64_t outputs,
               bool has_bias)
    : weight_(layer.random_parameter(name + "matrix", {outputs, inputs}, outputs)),
      bias_(has_bias ? layer.parameter(name + "bias", {outputs}, 0) : nullptr) {}

at::Tensor Linear::apply(const at::Tensor& x, bool rectifies) const {
  const at::Tensor bias = bias_ ? *bias_ : at::Tensor();
  if (suits_fused_linear(x, *weight_)) {
    return fused_linear(x, *weight_, bias, rectifies);
  }
  at::Tensor out = at::linear(x, *weight_, bias);
  return rectifies ? out.relu_() : out;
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

double read_dropout(const Node& rate) {
  const double value = rate.number_or(0, 0, 1);
  if (value == 1) {
    rate.fail("must be below 1, which would drop everything");
  }
  return value;
}

at::Tensor apply_dropout(const at::Tensor& x, double rate, bool training) {
  return training && rate > 0 ? at::dropout(x, rate, /*train=*/true) : x;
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
