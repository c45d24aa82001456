#pragma once

#include <sparseloom/embedding.h>

#include "training/model/gradient_buckets.h"

namespace sparseloom::training {

/// A vector or a matrix. What it points to is its value for the current forward pass.
using Parameter = std::shared_ptr<const at::Tensor>;

/// The layers' parameters. Each is a small table of which every row is looked up at every step, so
/// dense layers have all of the tables' fused optimizers, with the same formulas, on both devices.
class Parameters {
 public:
  Parameters(at::Device device, Ranks ranks, bool are_for_checking)
      : device_(device), ranks_(std::move(ranks)), are_for_checking_(are_for_checking) {}

  /// Then they only have shapes, and `finish` does nothing.
  bool are_for_checking() const { return are_for_checking_; }

  Parameter add(const std::string& name, const at::Tensor& initial);
  at::Tensor add_buffer(const std::string& name, const at::Tensor& initial);
  /// Called once, after the last `add`.
  void finish(const optim::Optimizer& optimizer);

  /// Gives every parameter its present value, tied to autograd if that is on.
  void refresh();
  /// Follows backward. Collective.
  void send_gradients();
  /// Follows `send_gradients`, and leaves every rank with the same ones.
  void receive_gradients();

  int64_t count() const { return count_; }
  /// Empty for a model without parameters.
  const Embedding& embedding() const { return embedding_; }
  const NamedTensors& buffers() const { return buffers_; }

 private:
  at::Device device_;
  Ranks ranks_;
  bool are_for_checking_;
  int64_t count_ = 0;
  std::vector<std::string> names_;  // in the order of their layers
  std::map<std::string, std::shared_ptr<at::Tensor>> values_;
  NamedTensors buffers_;
  Features every_row_;
  Embedding embedding_{nullptr};
  std::unique_ptr<GradientBuckets> buckets_;
};

}  // namespace sparseloom::training
