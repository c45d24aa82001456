// `train.from`: a run that another starts from. It is only read.
#pragma once

#include "training/model/model.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

class FormerRun {
 public:
  /// Refuses a config whose features or weights would mean something else than the run's.
  FormerRun(const Node& config, const RunFolder& new_folder, const Ranks& ranks);

  const Encoder& encoder() const { return encoder_; }
  /// Of the best model.
  std::string digest() const;

  /// Collective. Gives a new model the best weights and the latest state of the optimizers. Rows
  /// that its tables have gained keep their initial values.
  void load_into(Model& model, const Node& config, const Encoder& encoder) const;

 private:
  RunFolder folder_;
  std::filesystem::path scratch_folder_;
  Node config_;
  Encoder encoder_;
};

}  // namespace sparseloom::training
