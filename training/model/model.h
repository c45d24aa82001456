#pragma once

#include "training/model/inputs.h"

namespace sparseloom::training {

struct Output {
  at::Tensor value;    ///< of the last layer, in float32
  Values values;       ///< of all of the model's parts
  at::Tensor penalty;  ///< in training, if a feature has one
};

/// The features and layers that a config describes. On several ranks, each passes its share of the
/// examples, and all that computes is collective.
class Model {
 public:
  /// One line of a model's description.
  struct Part {
    std::string name;
    std::string type;
    std::string shape;
    int64_t parameters = 0;
  };

  /// Initial values come from torch's default generator.
  Model(const Node& config, const Schema& schema, const ModelOptions& options);

  const Ranks& ranks() const { return ranks_; }
  Inputs& inputs() { return inputs_; }
  const Inputs& inputs() const { return inputs_; }
  Output forward(const Prepared& prepared, bool training);
  /// Promises that the weights stay as they are, so that threads may `infer` at once.
  void freeze();
  /// A forward pass that records nothing.
  Output infer(const Examples& examples);
  /// The same, but autograd follows the output back to the vectors of these features.
  std::pair<Output, std::vector<at::Tensor>> trace(const Examples& examples,
                                                   std::span<const size_t> features);
  /// Starts to collect the gradients of the mean of the ranks' losses; `step` waits for the
  /// layers'.
  void backward(const at::Tensor& loss);
  /// Updates tables and layers with what backward collected, at `rate_factor` times their rates.
  void step(double rate_factor, std::optional<double> max_norm);

  bool is_for_checking() const { return parameters_.are_for_checking(); }
  /// Makes a tensor part of what is saved.
  at::Tensor add_buffer(const std::string& name, const at::Tensor& initial) {
    return parameters_.add_buffer(name, initial);
  }
  /// Gives every rank the leader's buffers, such as running averages.
  void share_buffers() const;

  /// Not copies. Without `with_slots` it is what inference needs. The ranks' tables together make
  /// up each table once, and the rest is the same on all.
  NamedTensors table_state(bool with_slots) const;
  NamedTensors layer_state(bool with_slots) const;
  /// In one process. `fill` is given both states in one, to write into or to replace tensors of.
  void load_state(c10::function_ref<void(NamedTensors&)> fill);
  /// Copies from the states that any number of ranks gave. The first part has the layers.
  void load_parts(std::span<const NamedTensors> parts);

  /// The features, then the layers.
  const std::vector<Part>& parts() const { return parts_; }
  /// The position of the part that a setting names.
  size_t find_part(const Node& name) const;
  /// What placeholder examples gave, for its shapes.
  const Output& placeholder_output() const { return placeholder_output_; }
  int64_t dense_parameters() const { return parameters_.count(); }
  /// The bytes that the features and layers give for one row.
  double activation_bytes() const { return activation_bytes_; }
  const std::vector<TablePlan>& tables() const { return inputs_.tables(); }

 private:
  struct Layer {
    std::vector<size_t> inputs;
    Forward forward;
  };

  Output run_layers(Values values, bool training) const;
  void add_layer(const Node& config, const Schema& schema, Values& placeholders);
  void load(std::span<const NamedTensors> parts, bool assign);

  Ranks ranks_;
  at::DeviceType device_type_;
  bool uses_bfloat16_;
  bool is_frozen_ = false;
  Inputs inputs_;
  Parameters parameters_;
  std::vector<Layer> layers_;
  std::vector<Part> parts_;
  Output placeholder_output_;
  double activation_bytes_ = 0;
};

}  // namespace sparseloom::training
