#pragma once

#include "training/model/objectives/objective.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

/// Rows to run a model on.
struct Request {
  std::string data;   ///< a file, folder or glob
  std::string edges;  ///< for a graph; the training edges if empty
  std::string output;
  std::vector<std::string> copy_columns;
  std::string encoding;  ///< that of the training files if empty
  std::string split;     ///< the rows to evaluate; see ReadOptions
};

/// A run's best model.
class Predictor {
 public:
  static Predictor open(const RunFolder& folder, const std::string& device);
  /// On several ranks, only a stream can be evaluated.
  Predictor(const Node& config, Encoder encoder, RunFolder folder, at::Device device,
            const Ranks& ranks = {});

  int64_t epoch() const { return epoch_; }

  Evaluation evaluate(const ExampleStream& stream) { return objective_->evaluate(model_, stream); }
  Evaluation evaluate(const Request& request);
  void predict(const Request& request);
  /// The `k` best items for each row; the loss's own `k` if 0.
  void recommend(const Request& request, int64_t k);
  void export_table(const std::string& name, const std::string& output, bool as_int8) const;

 private:
  /// Calls `use` on the request's rows. Names the row for which the model gives no number.
  void with_rows(const Request& request, ReadOptions options,
                 c10::function_ref<void(const ExampleStream&)> use) const;
  bool is_training_data(const std::string& path) const;
  /// Refuses an output that would replace an input or a part of the run.
  void check_output(const Request& request) const;

  Node manifest_;  // absent while the run is being trained
  Encoder encoder_;
  RunFolder folder_;
  at::Device device_;
  Model model_;
  std::unique_ptr<Objective> objective_;
  int64_t epoch_;
};

}  // namespace sparseloom::training
