#include "csrc/embedding/module/engine.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "csrc/core/op.h"
#include "csrc/embedding/lookup/tie.h"

namespace sparseloom {
namespace {

/// DistributedDataParallel averages the variable's gradient as backward ends. That usefully spreads
/// an overflow, but must not pass for a rescaling, as it would if it were rounded, compressed, or
/// missing on some rank. A callback that a callback queues runs after all the others.
void reset_variable_after_backward(const std::weak_ptr<EmbeddingEngine>& weak,
                                   const at::Tensor& variable) {
  torch::autograd::Engine::get_default_engine().queue_callback([=] {
    torch::autograd::Engine::get_default_engine().queue_callback([=] {
      if (const std::shared_ptr<EmbeddingEngine> engine = weak.lock()) {
        const at::NoGradGuard no_grad;
        engine->gradients.reset_variable(variable);
      }
    });
  });
}

/// Under `torch.autograd.grad`, which only returns gradients, it does not.
bool backward_accumulates_into(const at::Tensor& variable) {
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) {
    return true;
  }
  const auto found = plan->find(torch::autograd::impl::try_get_grad_accumulator(variable).get());
  return found != plan->end() && found->second.needed_;
}

/// A loss that includes the variable, such as a penalty on all parameters, must not pass for a
/// rescaling of the collected gradients.
struct IgnoreGradient final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override {
    return {gradients[0].defined() ? at::zeros_like(gradients[0]) : gradients[0]};
  }
};

class BatchSource final : public ActivationSource {
 public:
  BatchSource(const std::shared_ptr<EmbeddingEngine>& engine, Batch batch,
              variable_list activations)
      : engine_(engine),
        moves_(engine->moves()),
        batch_(std::move(batch)),
        activations_(std::move(activations)) {}

  variable_list produce(const at::Tensor& /*variable*/, const at::Tensor& /*input*/) override {
    return std::exchange(activations_, {});
  }

  at::Tensor receive(const at::Tensor& variable, const variable_list& gradients) override {
    const std::shared_ptr<EmbeddingEngine> engine = engine_.lock();
    if (engine && std::ranges::any_of(gradients, &at::Tensor::defined)) {
      backward_accumulates_into(variable) ? collect(*engine, variable, gradients)
                                          : engine->gradients.note_returned();
    }
    return at::zeros_like(variable);
  }

 private:
  void collect(EmbeddingEngine& engine, const at::Tensor& variable,
               const variable_list& gradients) const {
    const auto reading = engine.lock.for_reading();
    TORCH_CHECK(engine.moves() == moves_,
                "Embedding: the tables changed device or dtype between a lookup and its backward");
    engine.gradients.collect(variable, batch_, gradients);
    if (engine.shards) {
      reset_variable_after_backward(engine_, variable);
    }
  }

  std::weak_ptr<EmbeddingEngine> engine_;
  int64_t moves_;
  Batch batch_;
  variable_list activations_;
};

template <typename Range, typename Name>
std::string list_names(const Range& range, const Name& name_of) {
  std::string list;
  for (const auto& item : range) {
    list += (list.empty() ? "\"" : ", \"") + name_of(item) + "\"";
  }
  return list;
}

std::vector<Table> make_tables(std::vector<TableConfig> configs, Shards* shards) {
  if (shards != nullptr) {
    return shards->make_tables(std::move(configs));
  }
  std::vector<Table> tables;
  tables.reserve(configs.size());
  for (TableConfig& config : configs) {
    tables.emplace_back(std::move(config), Table::draw_seed());
  }
  return tables;
}

std::vector<Table> clone_tables(const EmbeddingEngine& engine) {
  std::vector<Table> tables;
  std::ranges::transform(engine.tables, std::back_inserter(tables), &Table::clone);
  return tables;
}

void keep_request_for_current_stream(const Request& request) {
  const auto keep = [](const Entries& entries) {
    std::ranges::for_each(std::array{entries.rows, entries.offsets, entries.weights},
                          keep_for_current_stream);
  };
  for (const Lookup& lookup : request.batch.lookups) {
    keep(lookup.entries);
    if (const std::optional<Bags>& bags = lookup.differentiable) {
      keep({bags->ids, bags->offsets, bags->weights});
    }
  }
  for (const Fetched& fetched : request.fetched) {
    keep(fetched.entries);
  }
  if (request.keys) {
    keep_for_current_stream(request.keys->section(0, 0));
  }
}

}  // namespace

EmbeddingEngine::EmbeddingEngine(Schema schema, const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                 const EmbeddingOptions& options)
    : shards(group ? std::make_unique<Shards>(group, schema.tables, schema.lookups) : nullptr),
      tables(make_tables(std::move(schema.tables), shards.get())),
      gradients(tables),
      features_(std::move(schema.features)),
      queue_depth_(options.queue_depth),
      variable_(at::empty({1}, at::device(at::kMeta).dtype(variable_dtype()))) {
  TORCH_CHECK(queue_depth_ >= 1, "Embedding: queue_depth must be at least 1, but is ",
              queue_depth_);
  move(options.device, std::nullopt);
}

EmbeddingEngine::EmbeddingEngine(const EmbeddingEngine& other)
    : enable_shared_from_this(other),
      shards(other.shards ? std::make_unique<Shards>(*other.shards) : nullptr),
      tables(clone_tables(other)),
      gradients(tables),
      features_(other.features_),
      queue_depth_(other.queue_depth_),
      variable_(other.variable_.detach().clone()),
      activation_dtype_(other.activation_dtype_) {}

Table& EmbeddingEngine::table(const std::string& name) {
  const auto name_of = [](const Table& table) -> const std::string& { return table.config().name; };
  const auto found = std::ranges::find(tables, name, name_of);
  TORCH_CHECK(found != tables.end(), "Embedding has no table \"", name, "\"; it has ",
              list_names(tables, name_of));
  return *found;
}

const Table& EmbeddingEngine::whole_table(const std::string& name) {
  const Table& found = table(name);
  TORCH_CHECK(!found.shard(), "table \"", name, "\" is sharded, so not every rank has its rows; ",
              "local_shard gives those of this rank");
  return found;
}

NamedTensors EmbeddingEngine::forward(const Features& inputs, bool is_training) {
  const RowsNeeded needed = records(is_training) ? RowsNeeded::Later : RowsNeeded::AtOnce;
  return activations_of(request(inputs, needed, is_training), is_training);
}

PendingLookup EmbeddingEngine::prefetch(const Features& inputs, bool is_training) const {
  const bool trains = records(is_training);
  Request waiting =
      request(inputs, trains ? RowsNeeded::Background : RowsNeeded::Later, is_training);
  if (trains) {
    waiting.batch.background = std::make_shared<BackgroundWork>(tables, waiting.batch.lookups);
  }
  return {weak_from_this(), moves_, std::move(waiting), StreamMark(variable_.device())};
}

NamedTensors EmbeddingEngine::finish(PendingLookup& pending, bool is_training) {
  TORCH_CHECK(pending.request && pending.engine.lock().get() == this,
              "Embedding: a prefetched batch serves once, and only the module that it came from");
  TORCH_CHECK(pending.moves == moves_,
              "Embedding: the tables changed device or dtype after this batch was prefetched");
  if (pending.prepared.follow()) {
    keep_request_for_current_stream(*pending.request);
  }
  return activations_of(*std::exchange(pending.request, std::nullopt), is_training);
}

void EmbeddingEngine::enqueue(const Features& inputs, bool is_training) {
  const std::lock_guard guard(queue_mutex_);
  TORCH_CHECK(std::ssize(queue_) < queue_depth_, "Embedding.enqueue: the queue is full, with ",
              "queue_depth=", queue_depth_, ". If a loop that ended early left a batch there, ",
              "call clear_queue(), or use prefetch, which leaves none. To enqueue further ahead, ",
              "raise queue_depth.");
  queue_.push_back(prefetch(inputs, is_training));
}

NamedTensors EmbeddingEngine::dequeue(bool is_training) {
  TORCH_CHECK(torch::autograd::get_current_graph_task_id() == -1,
              "Embedding.dequeue would take another batch when backward repeats it; call it "
              "outside the checkpointed function");
  std::unique_lock guard(queue_mutex_);
  TORCH_CHECK(!queue_.empty(), "Embedding.dequeue: the queue is empty; call enqueue first");
  PendingLookup oldest = std::move(queue_.front());
  queue_.pop_front();
  guard.unlock();
  return finish(oldest, is_training);
}

void EmbeddingEngine::clear_queue() {
  const std::lock_guard guard(queue_mutex_);
  queue_.clear();
}

void EmbeddingEngine::restart() {
  gradients.clear(variable_);
  const std::vector<int64_t> shared_seeds = shards ? shards->draw_seeds() : std::vector<int64_t>();
  for (size_t i = 0; i < tables.size(); ++i) {
    const int64_t seed = shards ? shared_seeds[i] : Table::draw_seed();
    if (!tables[i].config().allocator) {
      tables[i].restart(seed);
    }
  }
}

bool EmbeddingEngine::records(bool is_training) const {
  return is_training && needs_gradient(variable_);
}

bool EmbeddingEngine::looks_up_together(bool is_training) const {
  const auto is_sharded = [](const Table& table) { return table.shard().has_value(); };
  return shards && (records(is_training) || std::ranges::any_of(tables, is_sharded));
}

Request EmbeddingEngine::request(const Features& inputs, RowsNeeded needed,
                                 bool is_training) const {
  TORCH_CHECK(!variable_.is_meta(), "Embedding is on the meta device, where it has no rows; call ",
              "to_empty(device=...), or load a state dict");
  if (!looks_up_together(is_training)) {
    return {prepare(inputs, needed)};
  }
  return shards->request(variable_.device(), tables, [&] { return prepare(inputs, needed); });
}

Batch EmbeddingEngine::prepare(const Features& inputs, RowsNeeded needed) const {
  Batch batch;
  Intake intake;
  batch.lookups.reserve(inputs.size());
  for (const auto& [name, bags] : inputs) {
    const auto found = features_.find(name);
    TORCH_CHECK(found != features_.end(), "Embedding has no feature \"", name, "\"; it has ",
                list_names(features_, [](const auto& item) { return item.first; }));
    const Table& table = tables[found->second.table];
    // The shards need the rows at once, to ask for them, and again after this call.
    batch.lookups.emplace_back(found->second, table, bags,
                               table.shard() ? RowsNeeded::Later : needed, intake);
  }
  intake.launch();
  return batch;
}

NamedTensors EmbeddingEngine::activations_of(Request request, bool is_training) {
  Batch& batch = request.batch;
  if (batch.background) {
    batch.background->wait_for_rows();
  }
  if (shards) {
    shards->fetch(variable_.device(), tables, request);
  }
  variable_list rows = look_up(tables, batch.lookups, request.fetched);
  if (records(is_training)) {
    record(batch, rows);
  }
  NamedTensors activations;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Lookup& lookup = batch.lookups[i];
    at::Tensor result = lookup.finish(rows[i], tables[lookup.table].config().combiner);
    if (activation_dtype_ || result.device() != variable_.device()) {
      result = result.to(variable_.device(), activation_dtype_.value_or(result.scalar_type()));
    }
    activations.emplace_hint(activations.end(), lookup.name, std::move(result));
  }
  return activations;
}

void EmbeddingEngine::record(const Batch& batch, variable_list& activations) {
  TORCH_CHECK(!inside_torch_func(), "Embedding cannot train under a torch.func transform; look ",
              "up outside of it, or in eval mode");
  Batch trained{.background = batch.background};
  trained.lookups.reserve(activations.size());
  variable_list outputs;
  std::vector<size_t> positions;
  for (size_t i = 0; i < activations.size(); ++i) {
    if (!tables[batch.lookups[i].table].config().frozen) {
      trained.lookups.push_back(batch.lookups[i]);
      outputs.push_back(std::move(activations[i]));
      positions.push_back(i);
    }
  }
  if (positions.empty()) {
    return;
  }
  guard_variable();
  outputs = tie(
      variable_, std::nullopt,
      c10::make_intrusive<BatchSource>(shared_from_this(), std::move(trained), std::move(outputs)));
  for (size_t i = 0; i < positions.size(); ++i) {
    activations[positions[i]] = std::move(outputs[i]);
  }
}

// Not Tensor::register_hook, which removes the hooks that Python has added. Python's removes ours.
void EmbeddingEngine::guard_variable() {
  const std::lock_guard guard(hooks_mutex_);
  const auto is_ours = [](const auto& hook) { return dynamic_cast<IgnoreGradient*>(hook.get()); };
  if (auto& hooks = torch::autograd::impl::hooks(variable_); std::ranges::none_of(hooks, is_ours)) {
    hooks.push_back(std::make_unique<IgnoreGradient>());
  }
}

void EmbeddingEngine::set_variable(const at::Tensor& variable) {
  TORCH_CHECK(variable.numel() == 1 && variable.is_leaf() &&
                  variable.options().type_equal(variable_.options()),
              "Embedding: the variable must be a leaf with one element of ", variable_.dtype(),
              " on ", variable_.device());
  gradients.clear(variable_);
  variable_ = variable;
}

at::ScalarType EmbeddingEngine::variable_dtype() const {
  const auto is_double = [](const Table& table) { return table.config().dtype == at::kDouble; };
  return std::ranges::any_of(tables, is_double) ? at::kDouble : at::kFloat;
}

void EmbeddingEngine::move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
                           bool will_load) {
  if (device) {
    TORCH_CHECK(device->is_cpu() || device->is_cuda() || device->is_meta(),
                "Embedding cannot move to ", *device);
    device = at::empty({0}, *device).device();  // Turns "cuda" into "cuda:0".
  }
  const at::Device destination = device.value_or(variable_.device());
  bool changes = destination != variable_.device();
  for (const Table& table : tables) {
    changes |= table.would_move(device, dtype);
  }
  if (changes) {
    TORCH_CHECK(queue_.empty(), "Embedding cannot change device or dtype while ", queue_.size(),
                " batches are enqueued; dequeue them, or call clear_queue()");
    ++moves_;
    for (Table& table : tables) {
      table.to(device, dtype, will_load);
    }
    const at::TensorOptions options = at::device(destination).dtype(variable_dtype());
    if (variable_.is_meta() == destination.is_meta()) {
      variable_.set_data(variable_.detach().to(options));
    } else {
      gradients.clear(variable_);
      variable_ = at::zeros({1}, options).set_requires_grad(variable_.requires_grad());
    }
    gradients.move_to_tables(variable_);
    if (shards) {
      shards->move_to_tables(tables);
    }
  }
  activation_dtype_ = dtype ? dtype : activation_dtype_;
}

}  // namespace sparseloom
