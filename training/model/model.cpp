#include "training/model/model.h"

#include <ATen/autocast_mode.h>

#include <set>

#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

constexpr size_t kMaxLayers = 1024;
const std::string kTablePrefix = "tables.";
const std::string kLayerPrefix = "layers.";
const std::string kBufferPrefix = "buffers.";

/// Sets torch's autocast for this thread while it lives.
class Autocast {
 public:
  Autocast(at::DeviceType device, bool enabled)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        former_dtype_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, enabled);
    at::autocast::set_autocast_dtype(device, at::kBFloat16);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::clear_cache();  // It keeps the cast of every weight that is a leaf.
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, former_dtype_);
  }

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType former_dtype_;
};

Values pick(const Values& values, const std::vector<size_t>& positions) {
  Values picked;
  picked.reserve(positions.size());
  for (const size_t position : positions) {
    picked.push_back(values[position]);
  }
  return picked;
}

void update(Embedding embedding, double rate_factor) {
  if (embedding) {
    embedding->scale_learning_rates(rate_factor);
    embedding->apply_gradients();
  }
}

NamedTensors prefixed_state(const std::string& prefix, const Embedding& embedding,
                            bool with_slots) {
  NamedTensors state;
  for (const auto& [name, tensor] : embedding ? embedding->state_part() : NamedTensors()) {
    if (with_slots || !is_slot(name)) {
      state.emplace(prefix + name, tensor);
    }
  }
  return state;
}

void load_prefixed(const std::string& prefix, Embedding embedding,
                   std::span<const NamedTensors> parts, bool assign) {
  std::vector<NamedTensors> own_parts;
  for (const NamedTensors& part : parts) {
    NamedTensors own;
    for (const auto& [name, tensor] : part) {
      if (name.starts_with(prefix)) {
        own.emplace(name.substr(prefix.size()), tensor);
      }
    }
    if (!own.empty()) {
      own_parts.push_back(std::move(own));
    }
  }
  if (embedding) {
    embedding->load_parts(own_parts, assign);
  }
}

}  // namespace

Model::Model(const Node& config, const Schema& schema, const ModelOptions& options)
    : ranks_(options.ranks),
      device_type_(options.device.type()),
      uses_bfloat16_(config["train"]["precision"].choice_or("float32", {"float32", "bfloat16"}) ==
                     "bfloat16"),
      inputs_(config, schema, options),
      parameters_(options.device, options.ranks, options.purpose == Purpose::kChecking) {
  const at::NoGradGuard no_grad;
  const Examples examples = placeholder_examples(schema, options.device);
  Values placeholders = inputs_.forward(inputs_.prepare(examples, /*training=*/false));
  for (const FeatureInfo& feature : schema.features) {
    parts_.push_back({feature.name, "feature", placeholders[parts_.size()].shape()});
  }
  if (schema.has_graph) {
    parts_.push_back({"graph", "graph", placeholders.back().shape()});
  }
  if (schema.has_log) {
    parts_.push_back({"history", "history", placeholders.back().shape()});
  }

  const std::vector<Node> layers = config["model"].required().elements();
  if (layers.empty() || layers.size() > kMaxLayers) {
    config["model"].fail("must have from 1 to ", kMaxLayers, " layers, but has ", layers.size());
  }
  for (const Node& layer : layers) {
    add_layer(layer, schema, placeholders);
  }
  if (placeholders.back().kind() != Kind::kDense) {
    layers.back().fail("the last layer must give a dense row for each example, but gives ",
                       placeholders.back().shape());
  }

  std::set<size_t> used = {parts_.size() - 1};
  for (const Layer& layer : layers_) {
    used.insert(layer.inputs.begin(), layer.inputs.end());
  }
  const std::string loss = config["loss"].dump();
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (!used.contains(i) && parts_[i].type != "history" && options.purpose == Purpose::kChecking &&
        loss.find(concat('"', parts_[i].name, '"')) == std::string::npos) {
      note(concat("no layer takes ", quote(parts_[i].name), " as an input"));
    }
    if (placeholders[i].dense.defined()) {
      activation_bytes_ +=
          static_cast<double>(placeholders[i].dense.nbytes()) / placeholders[i].dense.size(0);
    }
  }
  parameters_.finish(options.purpose == Purpose::kTraining ? read_optimizer(config["optimizer"])
                                                           : optim::SGD{});
  placeholder_output_ = infer(examples);
}

void Model::add_layer(const Node& config, const Schema& schema, Values& placeholders) {
  const Node type_name = config["type"];
  const LayerType& type = LayerType::named(type_name);
  config.allow_keys({"name", "type", "inputs"}, type.keys);
  Node::Names names;
  for (const Part& part : parts_) {
    names.push_back(part.name);
  }
  const std::string name = config["name"].text();
  if (std::ranges::find(names, name) != names.end()) {
    config["name"].fail(quote(name), " is already the name of a feature or a layer");
  }

  Layer layer;
  for (const Node& input : config["inputs"].required().one_or_more()) {
    const auto found = std::ranges::find(names, input.text());
    if (found == names.end()) {
      input.fail(quote(input.text()), " is not a feature or an earlier layer",
                 suggest(input.text(), names));
    }
    layer.inputs.push_back(found - names.begin());
  }
  if (layer.inputs.empty()) {
    config["inputs"].fail("must name a feature or an earlier layer");
  }

  const int64_t parameters_before = parameters_.count();
  LayerBuilder builder(config, pick(placeholders, layer.inputs), schema, parameters_);
  layer.forward = type.build(builder);
  try {
    placeholders.push_back(layer.forward(builder.inputs(), /*training=*/false));
  } catch (const c10::Error& error) {
    builder.refuse_inputs(concat("needs shapes that fit (", error.what_without_backtrace(), ")"));
  }
  if (const at::Tensor& rows = placeholders.back().dense;
      rows.defined() && rows.numel() / rows.size(0) > 16 * LayerBuilder::kMaxWidth) {
    config.fail("gives ", placeholders.back().shape(), ", but the limit is ",
                16 * LayerBuilder::kMaxWidth, " numbers for each row");
  }
  if (const at::Tensor& rows = placeholders.back().dense; rows.defined()) {
    activation_bytes_ += sizeof(float) * std::max<double>(builder.outputs() - rows[0].numel(), 0);
  }
  parts_.push_back({name, config["type"].text(), placeholders.back().shape(),
                    parameters_.count() - parameters_before});
  layers_.push_back(std::move(layer));
}

void Model::freeze() {
  const at::NoGradGuard no_grad;
  parameters_.refresh();
  is_frozen_ = true;
}

Output Model::forward(const Prepared& prepared, bool training) {
  if (!is_frozen_) {
    parameters_.refresh();
  }
  Values values = inputs_.forward(prepared);
  const at::Tensor penalty = training ? inputs_.penalty(values, prepared.examples) : at::Tensor();
  Output output = run_layers(std::move(values), training);
  output.penalty = penalty;
  return output;
}

Output Model::run_layers(Values values, bool training) const {
  const Autocast autocast(device_type_, uses_bfloat16_);
  for (const Layer& layer : layers_) {
    values.push_back(layer.forward(pick(values, layer.inputs), training));
  }
  return {values.back().dense.to(at::kFloat), std::move(values)};
}

size_t Model::find_part(const Node& name) const {
  Node::Names names;
  for (const Part& part : parts_) {
    names.push_back(part.name);
  }
  return std::ranges::find(names, name.choice(names)) - names.begin();
}

Output Model::infer(const Examples& examples) {
  const at::NoGradGuard no_grad;
  return forward(inputs_.prepare(examples, /*training=*/false), /*training=*/false);
}

std::pair<Output, std::vector<at::Tensor>> Model::trace(const Examples& examples,
                                                        std::span<const size_t> features) {
  Values values;
  {
    const at::NoGradGuard no_grad;
    parameters_.refresh();
    values = inputs_.forward(inputs_.prepare(examples, /*training=*/false));
  }
  std::vector<at::Tensor> vectors;
  for (const size_t feature : features) {
    values[feature].dense = vectors.emplace_back(values[feature].dense.detach().requires_grad_());
  }
  return {run_layers(std::move(values), /*training=*/false), std::move(vectors)};
}

void Model::backward(const at::Tensor& loss) {
  loss.backward();
  parameters_.send_gradients();
}

void Model::step(double rate_factor, std::optional<double> max_norm) {
  if (max_norm) {
    parameters_.receive_gradients();
    std::vector<Embedding> all = {inputs_.embedding(), parameters_.embedding()};
    std::erase_if(all, [](const Embedding& embedding) { return embedding.is_empty(); });
    clip_grad_norm_({}, all, *max_norm);
  }
  // The tables go first, while the layers' gradients may still be on their way.
  update(inputs_.embedding(), rate_factor);
  parameters_.receive_gradients();
  update(parameters_.embedding(), rate_factor);
}

void Model::share_buffers() const {
  for (const auto& [name, buffer] : parameters_.buffers()) {
    ranks_.broadcast(buffer);
  }
}

NamedTensors Model::table_state(bool with_slots) const {
  return prefixed_state(kTablePrefix, inputs_.embedding(), with_slots);
}

NamedTensors Model::layer_state(bool with_slots) const {
  NamedTensors state = prefixed_state(kLayerPrefix, parameters_.embedding(), with_slots);
  for (const auto& [name, tensor] : parameters_.buffers()) {
    state.emplace(kBufferPrefix + name, tensor);
  }
  return state;
}

void Model::load_state(c10::function_ref<void(NamedTensors&)> fill) {
  const at::NoGradGuard no_grad;
  NamedTensors state = table_state(/*with_slots=*/true);
  state.merge(layer_state(/*with_slots=*/true));
  fill(state);
  load({&state, 1}, /*assign=*/true);
}

void Model::load_parts(std::span<const NamedTensors> parts) { load(parts, /*assign=*/false); }

void Model::load(std::span<const NamedTensors> parts, bool assign) {
  const at::NoGradGuard no_grad;
  load_prefixed(kTablePrefix, inputs_.embedding(), parts, assign);
  load_prefixed(kLayerPrefix, parameters_.embedding(), parts.first(1), assign);
  for (const auto& [name, buffer] : parameters_.buffers()) {
    const auto stored = parts[0].find(kBufferPrefix + name);
    TORCH_CHECK(stored != parts[0].end() && stored->second.sizes() == buffer.sizes(),
                "it lacks a buffer ", name, " of shape ", buffer.sizes());
    buffer.copy_(stored->second);
  }
}

}  // namespace sparseloom::training
