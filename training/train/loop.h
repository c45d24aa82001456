#pragma once

#include "training/model/objectives/objective.h"
#include "training/train/checkpoints.h"
#include "training/train/former_run.h"
#include "training/train/randomness.h"
#include "training/train/report/history.h"
#include "training/train/report/progress.h"
#include "training/train/settings.h"
#include "training/train/unseen_rows.h"

namespace sparseloom::training {

/// A model in training: its steps, epochs, early stopping and checkpoints. Every rank runs one, and
/// all take the same decisions.
class Loop {
 public:
  /// Builds the model, which takes the state of the folder's checkpoint if it `resumes`, and else
  /// that of a `former` run.
  Loop(const Node& config, const Encoder& encoder, const Splits& splits, RunFolder folder,
       at::Device device, Ranks ranks, bool resumes, const std::optional<FormerRun>& former);

  /// Trains to the end, leaving the best epoch's weights in the folder. Returns all epochs'
  /// records on the leader.
  std::vector<Node> run();

 private:
  bool is_done() const;
  /// Stops early at the limit of steps.
  void train_epoch();
  std::optional<Prepared> prepare_next(const ExampleStream& stream, int64_t step);
  void finish_step(const Prepared& prepared, const Output& output);
  void after_step();
  /// `seconds` is how long ago the latest may be.
  void checkpoint_if_due(double seconds);
  void seed(Draw draw, int64_t step) const;
  /// Validates, records the epoch, and keeps the weights if they are the best so far.
  void close_epoch(double seconds, int64_t rows);
  /// Brings the epoch's loss to the host, which on a GPU is a wait.
  double mean_loss();
  [[noreturn]] void fail_as_diverged(const std::string& symptom) const;

  Settings settings_;
  const Splits& splits_;
  RunFolder folder_;
  at::Device device_;
  Ranks ranks_;
  Model model_;
  std::unique_ptr<Objective> objective_;
  std::string monitored_;
  double learning_rate_;
  int64_t batches_per_epoch_;

  std::optional<UnseenRows> unseen_rows_;  // once the tables are loaded
  Position position_;
  at::Tensor loss_sum_;
  std::optional<History> history_;  // on the leader
  Progress progress_;
  Stopwatch since_checkpoint_;
  double last_checkpoint_seconds_ = 0;
};

/// The metric that decides which epoch is best.
std::string monitored_metric(const Node& config, const Objective& objective);

}  // namespace sparseloom::training
