#pragma once

#include <sparseloom/embedding/embedding.h>

namespace sparseloom::training {

/// A vector or a matrix. What it points to is its value for the current forward pass.
using Parameter = std::shared_ptr<const at::Tensor>;

/// The layers' parameters. Each is a small table of which every row is looked up at every step, so
/// dense layers have all of the tables' fused optimizers, with the same formulas, on both devices.
class Parameters {
 public:
  explicit Parameters(at::Device device) : device_(device) {}

  Parameter add(const std::string& name, const at::Tensor& initial);
  at::Tensor add_buffer(const std::string& name, const at::Tensor& initial);
  /// Called once, after the last `add`.
  void finish(const optim::Optimizer& optimizer);

  /// Gives every parameter its present value, tied to autograd if that is on.
  void refresh();

  int64_t count() const { return count_; }
  /// Empty for a model without parameters.
  const Embedding& embedding() const { return embedding_; }
  const NamedTensors& buffers() const { return buffers_; }

 private:
  at::Device device_;
  int64_t count_ = 0;
  std::map<std::string, std::shared_ptr<at::Tensor>> values_;
  NamedTensors buffers_;
  Features every_row_;
  Embedding embedding_{nullptr};
};

}  // namespace sparseloom::training
