#include <ATen/Functions.h>
#include <sparseloom/distributed/parts.h>
#include <sparseloom/embedding/embedding.h>
#include <sparseloom/embedding/engine.h>
#include <torch/serialize/archive.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace sparseloom {

EmbeddingImpl::EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer)
    : EmbeddingImpl(features, optimizer, nullptr) {}

EmbeddingImpl::EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer,
                             const c10::intrusive_ptr<c10d::ProcessGroup>& group)
    : EmbeddingImpl() {
  engine_ = std::make_shared<EmbeddingEngine>(Schema::of(features, optimizer), group);
  register_parameter("variable", variable());
}

EmbeddingImpl::~EmbeddingImpl() = default;

NamedTensors EmbeddingImpl::forward(const Features& features) {
  return engine_->forward(features, is_training());
}

void EmbeddingImpl::enqueue(const Features& features) { engine_->enqueue(features, is_training()); }

NamedTensors EmbeddingImpl::dequeue() { return engine_->dequeue(is_training()); }

void EmbeddingImpl::refuse_batch(const std::string& reason) {
  if (engine_->shards) {
    engine_->shards->refuse(reason);
  }
}

void EmbeddingImpl::apply_gradients() {
  const at::NoGradGuard no_grad;
  engine_->shards
      ? engine_->shards->apply_gradients(engine_->tables, engine_->gradients, variable())
      : engine_->gradients.apply(variable());
}

void EmbeddingImpl::zero_grad(bool /*set_to_none*/) { engine_->gradients.clear(variable()); }

at::Tensor EmbeddingImpl::gradient_norm(double p) {
  TORCH_CHECK(p > 0, "Embedding: the order of a norm must be above 0, but is ", p);
  const at::NoGradGuard no_grad;
  if (engine_->shards) {
    return engine_->shards->gradient_norm(engine_->tables, engine_->gradients, variable(), p);
  }
  const std::vector<at::Tensor> norms = engine_->gradients.norms(variable(), p);
  return norms.empty() ? at::zeros({}, variable().options())
                       : at::linalg_vector_norm(at::stack(norms), p);
}

void EmbeddingImpl::scale_gradients(const at::Tensor& factor) {
  TORCH_CHECK(factor.numel() == 1, "Embedding: factor must be one number, but has shape ",
              factor.sizes());
  const at::NoGradGuard no_grad;
  engine_->gradients.scale(variable(), factor.squeeze());
}

void EmbeddingImpl::expect_cleared_gradients(bool expected) {
  engine_->gradients.expect_cleared(expected);
}

std::vector<std::string> EmbeddingImpl::table_names() const {
  std::vector<std::string> names;
  for (const Table& table : engine_->tables) {
    names.push_back(table.config().name);
  }
  return names;
}

at::Tensor EmbeddingImpl::table(const std::string& name) const {
  return engine_->whole_table(name).held_weights();
}

at::Tensor EmbeddingImpl::table_ids(const std::string& name) const {
  const Table& table = engine_->whole_table(name);
  TORCH_CHECK(table.config().dynamic, "table \"", name, "\" is not dynamic, so it keeps no ids");
  return table.keys();
}

bool EmbeddingImpl::is_sharded(const std::string& name) const {
  return engine_->table(name).shard().has_value();
}

at::Tensor EmbeddingImpl::local_shard(const std::string& name) const {
  return engine_->table(name).held_weights();
}

at::Tensor EmbeddingImpl::local_ids(const std::string& name) const {
  return engine_->table(name).keys();
}

std::string EmbeddingImpl::plan() const {
  return engine_->shards ? engine_->shards->plan().text : "";
}

Traffic EmbeddingImpl::bytes_sent() const {
  return engine_->shards ? engine_->shards->bytes_sent() : Traffic{};
}

int64_t EmbeddingImpl::step_count(const std::string& name) const {
  return engine_->table(name).step_count();
}

void EmbeddingImpl::set_frozen(const std::string& name, bool frozen) {
  engine_->table(name).set_frozen(frozen);
}

double EmbeddingImpl::base_learning_rate(const std::string& name) const {
  return optim::learning_rate_of(engine_->table(name).optimizer());
}

void EmbeddingImpl::set_learning_rate(const std::string& name, double rate) {
  engine_->table(name).set_learning_rate(rate);
}

void EmbeddingImpl::set_learning_rates(const std::vector<double>& rates) {
  TORCH_CHECK(rates.size() == engine_->tables.size(), "Embedding: rates must have one number for ",
              "each of the ", engine_->tables.size(), " tables, but has ", rates.size());
  for (size_t i = 0; i < rates.size(); ++i) {
    engine_->tables[i].set_learning_rate(rates[i]);
  }
}

void EmbeddingImpl::scale_learning_rates(double factor) {
  for (Table& table : engine_->tables) {
    table.set_learning_rate(factor * optim::learning_rate_of(table.optimizer()));
  }
}

NamedTensors EmbeddingImpl::state() const {
  return state_of(engine_->tables, /*with_replicas=*/true);
}

NamedTensors EmbeddingImpl::state_part() const {
  return state_of(engine_->tables,
                  /*with_replicas=*/!engine_->shards || engine_->shards->rank() == 0);
}

std::vector<NamedTensors> EmbeddingImpl::bucket_parts(const std::string& name) const {
  return bucket_parts_of(engine_->table(name));
}

void EmbeddingImpl::load_state(const NamedTensors& state, bool assign) {
  load_parts({&state, 1}, assign);
}

void EmbeddingImpl::load_parts(std::span<const NamedTensors> parts, bool assign) {
  const at::NoGradGuard no_grad;
  const std::function<void()> load = prepare_load(engine_->tables, parts, assign);
  zero_grad();
  load();
}

const at::Tensor& EmbeddingImpl::variable() const { return engine_->variable(); }

void EmbeddingImpl::set_variable(const at::Tensor& variable) {
  if (!variable.is_same(engine_->variable())) {
    engine_->set_variable(variable);
    parameters_["variable"] = variable;
  }
}

void EmbeddingImpl::to(at::Device device, at::ScalarType dtype, bool /*non_blocking*/) {
  engine_->move(device, dtype);
}

void EmbeddingImpl::to(at::ScalarType dtype, bool /*non_blocking*/) {
  engine_->move(std::nullopt, dtype);
}

void EmbeddingImpl::to(at::Device device, bool /*non_blocking*/) {
  engine_->move(device, std::nullopt);
}

void EmbeddingImpl::save(torch::serialize::OutputArchive& archive) const {
  for (const auto& [name, tensor] : state()) {
    archive.write(name, tensor, /*is_buffer=*/true);
  }
}

void EmbeddingImpl::load(torch::serialize::InputArchive& archive) {
  NamedTensors stored;
  for (const std::string& name : archive.keys()) {
    archive.read(name, stored[name], /*is_buffer=*/true);
  }
  load_state(stored);
}

std::shared_ptr<torch::nn::Module> EmbeddingImpl::clone(
    const std::optional<at::Device>& device) const {
  const std::shared_ptr<EmbeddingImpl> copy(new EmbeddingImpl);
  copy->copy_from(*this, device);
  return copy;
}

void EmbeddingImpl::clone_(Module& other, const std::optional<at::Device>& device) {
  copy_from(dynamic_cast<const EmbeddingImpl&>(other), device);
}

void EmbeddingImpl::copy_from(const EmbeddingImpl& other, const std::optional<at::Device>& device) {
  const at::NoGradGuard no_grad;
  engine_ = std::make_shared<EmbeddingEngine>(*other.engine_);
  engine_->move(device, std::nullopt);
  parameters_.clear();
  register_parameter("variable", variable(), other.variable().requires_grad());
  train(other.is_training());
}

}  // namespace sparseloom
