#include <ATen/Functions.h>
#include <sparseloom/embedding.h>
#include <torch/serialize/archive.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "csrc/embedding/module/engine.h"
#include "csrc/embedding/sharding/parts.h"

namespace sparseloom {
namespace {

/// A module on a GPU may have some of its tables on the host.
at::Device device_of(std::span<const NamedTensors> parts) {
  for (const NamedTensors& part : parts) {
    for (const auto& [name, tensor] : part) {
      if (!tensor.is_cpu()) {
        return tensor.device();
      }
    }
  }
  return at::kCPU;
}

}  // namespace

EmbeddingImpl::EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer)
    : EmbeddingImpl(features, optimizer, EmbeddingOptions{}) {}

EmbeddingImpl::EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer,
                             const EmbeddingOptions& options)
    : EmbeddingImpl(features, optimizer, nullptr, options) {}

EmbeddingImpl::EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer,
                             const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                             const EmbeddingOptions& options)
    : EmbeddingImpl() {
  engine_ = std::make_shared<EmbeddingEngine>(Schema::of(features, optimizer), group, options);
  register_parameter("variable", variable());
}

EmbeddingImpl::~EmbeddingImpl() = default;

NamedTensors EmbeddingImpl::forward(const Features& features) {
  const auto reading = engine_->lock.for_reading();
  return engine_->forward(features, is_training());
}

std::shared_ptr<PendingLookup> EmbeddingImpl::prefetch(const Features& features) {
  const auto reading = engine_->lock.for_reading();
  return std::make_shared<PendingLookup>(engine_->prefetch(features, is_training()));
}

NamedTensors EmbeddingImpl::finish(PendingLookup& pending) {
  const auto reading = engine_->lock.for_reading();
  return engine_->finish(pending, is_training());
}

void EmbeddingImpl::enqueue(const Features& features) {
  const auto reading = engine_->lock.for_reading();
  engine_->enqueue(features, is_training());
}

NamedTensors EmbeddingImpl::dequeue() {
  const auto reading = engine_->lock.for_reading();
  return engine_->dequeue(is_training());
}

void EmbeddingImpl::clear_queue() { engine_->clear_queue(); }

void EmbeddingImpl::refuse_batch(const std::string& reason) {
  if (engine_->looks_up_together(is_training())) {
    engine_->shards->refuse(reason);
  }
}

void EmbeddingImpl::apply_gradients() {
  const at::NoGradGuard no_grad;
  const auto writing = engine_->lock.for_writing();
  engine_->gradients.begin_step(variable());
  engine_->shards
      ? engine_->shards->apply_gradients(engine_->tables, engine_->gradients, variable())
      : engine_->gradients.apply(variable());
}

void EmbeddingImpl::zero_grad(bool /*set_to_none*/) { engine_->gradients.clear(variable()); }

at::Tensor EmbeddingImpl::gradient_norm(double p) {
  TORCH_CHECK(p > 0, "Embedding: the order of a norm must be above 0, but is ", p);
  const at::NoGradGuard no_grad;
  const auto reading = engine_->lock.for_reading();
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

void EmbeddingImpl::clamp_gradients(double low, double high) {
  TORCH_CHECK(low <= 0 && high >= 0, "Embedding: gradients must be clamped to a range that holds ",
              "0, which is that of the unused rows, but it is [", low, ", ", high, "]");
  const at::NoGradGuard no_grad;
  const auto reading = engine_->lock.for_reading();
  engine_->shards ? engine_->shards->clamp_gradients(engine_->tables, engine_->gradients,
                                                     variable(), {low, high})
                  : engine_->gradients.clamp(variable(), {low, high});
}

void EmbeddingImpl::expect_updates() { engine_->gradients.expect_updates(); }

void EmbeddingImpl::note_other_step() { engine_->gradients.note_passed_over(); }

void EmbeddingImpl::reset_parameters() {
  const at::NoGradGuard no_grad;
  const auto writing = engine_->lock.for_writing();
  engine_->restart();
}

std::vector<std::string> EmbeddingImpl::table_names() const {
  std::vector<std::string> names;
  for (const Table& table : engine_->tables) {
    names.push_back(table.config().name);
  }
  return names;
}

at::Tensor EmbeddingImpl::table(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return engine_->whole_table(name).held_weights();
}

at::Tensor EmbeddingImpl::table_ids(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  const Table& table = engine_->whole_table(name);
  TORCH_CHECK(table.config().dynamic, "table \"", name, "\" is not dynamic, so it keeps no ids");
  return table.keys();
}

bool EmbeddingImpl::is_sharded(const std::string& name) const {
  return engine_->table(name).shard().has_value();
}

at::Tensor EmbeddingImpl::local_shard(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return engine_->table(name).held_weights();
}

at::Tensor EmbeddingImpl::local_ids(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return engine_->table(name).keys();
}

std::string EmbeddingImpl::plan() const {
  return engine_->shards ? engine_->shards->plan().text : "";
}

Traffic EmbeddingImpl::bytes_sent() const {
  return engine_->shards ? engine_->shards->bytes_sent() : Traffic{};
}

int64_t EmbeddingImpl::step_count(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return engine_->table(name).step_count();
}

void EmbeddingImpl::set_frozen(const std::string& name, bool frozen) {
  const auto writing = engine_->lock.for_writing();
  engine_->table(name).set_frozen(frozen);
}

double EmbeddingImpl::base_learning_rate(const std::string& name) const {
  return optim::learning_rate_of(engine_->table(name).optimizer());
}

void EmbeddingImpl::set_learning_rate(const std::string& name, double rate) {
  Table::set_learning_rates({&engine_->table(name), 1}, {&rate, 1});
}

void EmbeddingImpl::set_learning_rates(const std::vector<double>& rates,
                                       const std::optional<at::Tensor>& factor) {
  TORCH_CHECK(rates.size() == engine_->tables.size(), "Embedding: rates must have one number for ",
              "each of the ", engine_->tables.size(), " tables, but has ", rates.size());
  Table::set_learning_rates(engine_->tables, rates, factor.value_or(at::Tensor()));
}

void EmbeddingImpl::scale_learning_rates(double factor) {
  std::vector<double> rates(engine_->tables.size());
  std::ranges::transform(engine_->tables, rates.begin(), [&](const Table& table) {
    return factor * optim::learning_rate_of(table.optimizer());
  });
  set_learning_rates(rates);
}

NamedTensors EmbeddingImpl::state() const {
  const auto reading = engine_->lock.for_reading();
  return state_of(engine_->tables, /*with_replicas=*/true);
}

NamedTensors EmbeddingImpl::state(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return state_of({&engine_->table(name), 1}, /*with_replicas=*/true);
}

NamedTensors EmbeddingImpl::state_part() const {
  const auto reading = engine_->lock.for_reading();
  return state_of(engine_->tables,
                  /*with_replicas=*/!engine_->shards || engine_->shards->rank() == 0);
}

std::vector<NamedTensors> EmbeddingImpl::bucket_parts(const std::string& name) const {
  const auto reading = engine_->lock.for_reading();
  return bucket_parts_of(engine_->table(name));
}

void EmbeddingImpl::load_state(const NamedTensors& state, bool assign) {
  load_parts({&state, 1}, assign);
  zero_grad();
}

void EmbeddingImpl::load_parts(std::span<const NamedTensors> parts, bool assign) {
  const at::NoGradGuard no_grad;
  const auto writing = engine_->lock.for_writing();
  const std::function<void()> load = prepare_load(engine_->tables, parts, assign);
  if (variable().is_meta()) {
    engine_->move(device_of(parts), std::nullopt, /*will_load=*/true);
    parameters_["variable"] = variable();
  }
  load();
}

const at::Tensor& EmbeddingImpl::variable() const { return engine_->variable(); }

void EmbeddingImpl::set_variable(const at::Tensor& variable) {
  if (!variable.is_same(engine_->variable())) {
    const auto writing = engine_->lock.for_writing();
    engine_->set_variable(variable);
    parameters_["variable"] = variable;
  }
}

void EmbeddingImpl::to(at::Device device, at::ScalarType dtype, bool /*non_blocking*/) {
  move(device, dtype);
}

void EmbeddingImpl::to(at::ScalarType dtype, bool /*non_blocking*/) { move(std::nullopt, dtype); }

void EmbeddingImpl::to(at::Device device, bool /*non_blocking*/) { move(device, std::nullopt); }

void EmbeddingImpl::move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype) {
  const at::NoGradGuard no_grad;
  const auto writing = engine_->lock.for_writing();
  engine_->move(device, dtype);
  parameters_["variable"] = variable();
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
  const std::shared_ptr<EmbeddingEngine> source = other.engine_;
  const auto reading = source->lock.for_reading();
  engine_ = std::make_shared<EmbeddingEngine>(*source);
  engine_->move(device, std::nullopt);
  parameters_.clear();
  register_parameter("variable", variable(), other.variable().requires_grad());
  train(other.is_training());
}

}  // namespace sparseloom
