#pragma once

#include <sparseloom/embedding/bags.h>
#include <sparseloom/embedding/config.h>
#include <torch/nn/module.h>

#include <map>

namespace sparseloom {

using FeatureConfigs = std::vector<std::pair<std::string, FeatureConfig>>;
using Features = std::map<std::string, Bags>;
using NamedTensors = std::map<std::string, at::Tensor>;

/// A table as `offset + scale * codes`, row by row. No element is off by more than `scale / 2`.
struct QuantizedTable {
  at::Tensor codes;   // [rows, dim], int8
  at::Tensor scale;   // [rows], float32
  at::Tensor offset;  // [rows], float32
};

/// Embedding tables with their optimizers, in the style of TensorFlow's TPUEmbedding.
///
/// The tables are neither parameters nor buffers. Backward collects the activations' gradients, and
/// `apply_gradients` updates the rows that they came from. The only parameter is a one-element
/// variable, whose gradient stands for the collected ones: scaling or clearing it scales or drops
/// them.
class EmbeddingImpl : public torch::nn::Module {
 public:
  /// Each table's seed is drawn from torch's default generator.
  explicit EmbeddingImpl(const FeatureConfigs& features,
                         const optim::Optimizer& optimizer = optim::SGD{});
  ~EmbeddingImpl() override;

  /// The activations of the given features, which may be any of the configured ones. Records
  /// nothing in eval mode or without grad mode.
  NamedTensors forward(const Features& features);

  /// Checks and copies a batch, and groups its ids in the background.
  void enqueue(const Features& features);
  /// The activations of the oldest enqueued batch, from the tables as they are now.
  NamedTensors dequeue();

  /// One fused update of the rows that were touched. If a gradient is not finite, this drops them
  /// all, changes nothing and throws.
  void apply_gradients();
  /// Drops the collected gradients.
  void zero_grad(bool set_to_none = true) override;
  /// The p-norm of the collected gradients, after merging those of the same row.
  at::Tensor gradient_norm(double p = 2);
  /// Whether it is expected, and so no reason to warn, that others clear the variable's gradient.
  void expect_cleared_gradients(bool expected);

  /// In the order in which the features first name them.
  std::vector<std::string> table_names() const;
  /// The `[rows, dim]` weights, writable in place.
  at::Tensor table(const std::string& name) const;
  /// The id of each row of a dynamic table.
  at::Tensor table_ids(const std::string& name) const;
  /// How many updates the table has had.
  int64_t step_count(const std::string& name) const;
  QuantizedTable export_int8(const std::string& name) const;
  void set_frozen(const std::string& name, bool frozen);

  /// The rate that the table's optimizer was configured with.
  double base_learning_rate(const std::string& name) const;
  void set_learning_rate(const std::string& name, double rate);
  /// Sets every table's rate to `factor` times its base rate, for schedules.
  void scale_learning_rates(double factor);

  /// Weights, slots, step counts, seeds and id maps, named as in "movies.weight". The tensors are
  /// contiguous and mostly not copies, so clone them to keep a snapshot.
  NamedTensors state() const;
  /// Takes what `state` gave, or throws and changes nothing. Drops the collected gradients. With
  /// `assign`, tensors of the right dtype and device are adopted and not copied.
  void load_state(const NamedTensors& state, bool assign = false);

  const at::Tensor& variable() const;
  /// For a client that owns the parameter, as the Python module does.
  void set_variable(const at::Tensor& variable);

  /// A dtype applies to the tables and to the activations.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

TORCH_MODULE(Embedding);

/// Clips the parameters' gradients and the embeddings' merged rows to one joint norm, which it
/// returns. `parameters` may include the embeddings' variables.
at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters,
                           const std::vector<Embedding>& embeddings, double max_norm, double p = 2);

}  // namespace sparseloom
