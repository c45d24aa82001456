#pragma once

#include <sparseloom/bags.h>
#include <sparseloom/detail/macros.h>
#include <sparseloom/table_config.h>
#include <torch/nn/module.h>

#include <map>
#include <span>

namespace c10d {
class ProcessGroup;
}

namespace SPARSELOOM_API sparseloom {

class EmbeddingEngine;
/// A batch between `prefetch` and its lookup. Dropping it leaves nothing behind.
struct PendingLookup;

using FeatureConfigs = std::vector<std::pair<std::string, FeatureConfig>>;
using Features = std::map<std::string, Bags>;
using NamedTensors = std::map<std::string, at::Tensor>;

/// A table as `offset + scale * codes`, row by row. No element is off by more than `scale / 2`.
struct QuantizedTable {
  at::Tensor codes;   // [rows, dim], int8
  at::Tensor scale;   // [rows], float32
  at::Tensor offset;  // [rows], float32
};

/// The bytes that one rank has sent to the others since the module was made.
struct Traffic {
  int64_t ids = 0;
  int64_t activations = 0;  // the rows that others asked for
  int64_t gradients = 0;    // with their ids
  int64_t control = 0;      // counts, flags and norms
};

struct EmbeddingOptions {
  /// On the meta device, only mapped tables have memory until the module moves or loads.
  at::Device device = at::kCPU;
  /// How many batches may be enqueued at once.
  int64_t queue_depth = 1;
};

/// Embedding tables with their optimizers, in the style of TensorFlow's TPUEmbedding.
///
/// The tables are neither parameters nor buffers. Backward collects the activations' gradients, and
/// `apply_gradients` updates the rows that they came from. The only parameter is a one-element
/// variable, whose gradient stands for the collected ones: scaling or clearing it scales or drops
/// them. Any number of threads may look up while one trains; each lookup sees whole steps,
/// on a GPU if they share a stream.
///
/// With a process group, the tables are spread over its ranks, and each rank passes its own part of
/// the batch, which may be empty or have no features at all.
/// - The constructor, `reset_parameters`, `forward`, `prefetch`, `enqueue`, `dequeue`,
///   `refuse_batch`, `gradient_norm` (and so `clip_grad_norm_`), `clamp_gradients` and
///   `apply_gradients` are collective: every rank makes these calls in the same order, also
///   relative to other collectives of the group, and so from one thread. Nothing else communicates,
///   not even backward. Nor does a lookup that records nothing, if every table is replicated.
/// - Gradients are averaged over the ranks, as in DistributedDataParallel: the tables descend the
///   mean of the ranks' losses. The variable's gradient may be averaged with the dense ones, or be
///   left alone.
/// - A bad batch or a gradient that is not finite on one rank throws on every rank, and changes
///   nothing. The module stays usable.
class EmbeddingImpl : public torch::nn::Module {
 public:
  /// Each table's seed is drawn from torch's default generator.
  explicit EmbeddingImpl(const FeatureConfigs& features,
                         const optim::Optimizer& optimizer = optim::SGD{});
  /// Spreads the tables over `group`, unless it is null. All ranks give the same configuration. The
  /// seeds are rank 0's, so the tables start as they would in one process with its generator.
  EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer,
                const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                const EmbeddingOptions& options = {});
  EmbeddingImpl(const FeatureConfigs& features, const optim::Optimizer& optimizer,
                const EmbeddingOptions& options);
  EmbeddingImpl(const EmbeddingImpl&) = delete;
  EmbeddingImpl& operator=(const EmbeddingImpl&) = delete;
  ~EmbeddingImpl() override;

  /// The activations of the given features, which may be any of the configured ones. Records
  /// nothing in eval mode or without grad mode.
  NamedTensors forward(const Features& features);

  /// Checks and copies a batch, and groups its ids in the background. With a process group, the
  /// ids then travel until `finish` needs them.
  std::shared_ptr<PendingLookup> prefetch(const Features& features);
  /// The activations of a prefetched batch, from the tables as they are now.
  NamedTensors finish(PendingLookup& pending);
  /// `prefetch` into the module's queue. Throws if that holds `queue_depth` batches already.
  void enqueue(const Features& features);
  /// `finish` for the oldest enqueued batch.
  NamedTensors dequeue();
  void clear_queue();
  /// Stands in for `forward`, `prefetch` or `enqueue` on a rank that has no valid batch to give. On
  /// the other ranks, that call throws with this rank's number and `reason`.
  void refuse_batch(const std::string& reason);

  /// One fused update of the rows that were touched. If a gradient is not finite, this drops them
  /// all, changes nothing and throws.
  void apply_gradients();
  /// Drops the collected gradients.
  void zero_grad(bool set_to_none = true) override;
  /// The p-norm of the collected gradients, after merging those of the same row on all ranks.
  at::Tensor gradient_norm(double p = 2);
  /// Multiplies the collected gradients by a tensor of one number.
  void scale_gradients(const at::Tensor& factor);
  /// Clamps the collected gradients, after merging those of the same row on all ranks.
  void clamp_gradients(double low, double high);
  /// Backward throws in a loop that keeps passing the gradients over, or only ever collects them,
  /// unless this or `apply_gradients` has been called.
  void expect_updates();
  /// Tells that check that the rest of the model has taken a step.
  void note_other_step();

  /// Starts the tables again under new seeds, but for mapped ones. Pretrained weights are not kept.
  void reset_parameters();

  /// In the order in which the features first name them.
  std::vector<std::string> table_names() const;
  /// The `[rows, dim]` weights, writable in place. This and the next two refuse a sharded table.
  at::Tensor table(const std::string& name) const;
  /// The id of each row of a dynamic table.
  at::Tensor table_ids(const std::string& name) const;
  QuantizedTable export_int8(const std::string& name) const;
  /// How many updates the table has had.
  int64_t step_count(const std::string& name) const;
  void set_frozen(const std::string& name, bool frozen);

  /// Whether some rank lacks some of the table's rows.
  bool is_sharded(const std::string& name) const;
  /// The rows that this rank holds, which may be all or none, writable in place.
  at::Tensor local_shard(const std::string& name) const;
  /// For each of those, its row in the whole table, or its id in a dynamic one. On the CPU.
  at::Tensor local_ids(const std::string& name) const;
  /// Where each table lives, as lines of text. Empty without a process group.
  std::string plan() const;
  Traffic bytes_sent() const;

  /// The rate that the table's optimizer was configured with.
  double base_learning_rate(const std::string& name) const;
  void set_learning_rate(const std::string& name, double rate);
  /// One for each table, in the order of `table_names`. If there is a `factor`, the GPU multiplies
  /// them by that number, and reads it anew whenever a captured step is replayed.
  void set_learning_rates(const std::vector<double>& rates,
                          const std::optional<at::Tensor>& factor = {});
  /// Sets every table's rate to `factor` times its base rate, for schedules.
  void scale_learning_rates(double factor);

  /// Weights, slots, step counts, seeds and id maps, named as in "movies.weight". The tensors are
  /// contiguous and mostly not copies, so clone them to keep a snapshot. Of a sharded table they
  /// are this rank's rows, and "movies.range" is `{first, end, total}`, counted in rows, or for a
  /// dynamic table in buckets of the ids' hashes.
  NamedTensors state() const;
  /// One table's share of that.
  NamedTensors state(const std::string& name) const;
  /// Takes what `state` gave, or throws and changes nothing. Drops the collected gradients. With
  /// `assign`, tensors of the right dtype and device are adopted and not copied. From the meta
  /// device, the module moves to where the weights are.
  void load_state(const NamedTensors& state, bool assign = false);

  /// What this rank writes to a checkpoint: `state`, with each replicated table on only one rank.
  NamedTensors state_part() const;
  /// Loads from the parts of any number of ranks with any plan, in any order; a whole `state` is a
  /// part too. Reads only the rows that this rank holds, so the parts may be mapped files. `assign`
  /// applies where one part has all of those. Throws and changes nothing if a row is missing.
  void load_parts(std::span<const NamedTensors> parts, bool assign = false);
  /// This rank's state of a dynamic table as copies, one part for each bucket that it holds.
  std::vector<NamedTensors> bucket_parts(const std::string& name) const;

  const at::Tensor& variable() const;
  /// For a client that owns the parameter, as the Python module does.
  void set_variable(const at::Tensor& variable);

  /// A dtype applies to the tables and to the activations.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
  /// The copy holds its tables in memory, has no queue or gradients, and shares the process group.
  std::shared_ptr<Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

 private:
  EmbeddingImpl() : Module("sparseloom::Embedding") {}
  /// How a `Cloneable` parent makes this a copy of `other`.
  void clone_(Module& other, const std::optional<at::Device>& device) override;
  void move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype);
  void copy_from(const EmbeddingImpl& other, const std::optional<at::Device>& device);

  std::shared_ptr<EmbeddingEngine> engine_;
};

TORCH_MODULE(Embedding);

/// Clips the parameters' gradients and the embeddings' merged rows to one joint norm, which it
/// returns. `parameters` may include the embeddings' variables.
at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters,
                           const std::vector<Embedding>& embeddings, double max_norm, double p = 2);

}  // namespace SPARSELOOM_API sparseloom
