// A loss, with the metrics and the predictions that go with it.
#pragma once

#include "training/io/tables/table_writer.h"
#include "training/model/model.h"
#include "training/model/objectives/evaluation.h"

namespace sparseloom::training {

struct NotFinite : std::runtime_error {
  explicit NotFinite(int64_t first_row)
      : std::runtime_error("the model's output is NaN or infinite; lower the learning rate"),
        row(first_row) {}

  int64_t row;  ///< in its stream, from 0
};

/// Throws NotFinite.
void check_finite(const at::Tensor& outputs, int64_t rows_before);

class Objective {
 public:
  explicit Objective(Ranks ranks) : ranks_(std::move(ranks)) {}
  virtual ~Objective() = default;

  /// Averaged over the ranks, this is the mean over the scored examples, by their weights.
  virtual at::Tensor loss(const Output& output, const Examples& examples) const = 0;
  /// Whether an example's loss is free of the others in its batch.
  virtual bool scores_rows_alone() const { return true; }
  /// Recomputes whatever follows from the model and the training rows together.
  virtual void refresh(Model& /*model*/, const Splits& /*splits*/) {}

  /// The first is what early stopping watches by default.
  virtual std::vector<std::string> metric_names() const = 0;
  /// Over the examples of all ranks, each of which gets the result.
  virtual Evaluation evaluate(Model& model, const ExampleStream& stream) const = 0;

  /// One cell for each example.
  virtual Cells predictions(const Output& output) const = 0;

 protected:
  const Ranks& ranks() const { return ranks_; }
  /// This rank's term of a loss. `weights` may be undefined.
  at::Tensor weighted_mean(const at::Tensor& values, const at::Tensor& weights,
                           const Examples& examples) const;

 private:
  Ranks ranks_;
};

Task task_of(const Node& config);

/// Checks that the model's output suits the config's loss.
std::unique_ptr<Objective> make_objective(const Node& config, const Encoder& encoder, Model& model);

/// The elements of a tensor on any device.
template <typename T>
std::vector<T> to_vector(const at::Tensor& tensor) {
  const at::Tensor host = tensor.to(at::kCPU, c10::CppTypeToScalarType<T>::value).contiguous();
  return {host.const_data_ptr<T>(), host.const_data_ptr<T>() + host.numel()};
}

}  // namespace sparseloom::training
