#pragma once

#include <optional>

#include "training/config/node.h"
#include "training/model/device.h"

namespace sparseloom::training {

/// The factor on every learning rate, as a function of the step alone.
class Schedule {
 public:
  explicit Schedule(const Node& config);
  /// `step` counts from 0.
  double factor(int64_t step, int64_t total_steps) const;

 private:
  std::string type_;
  int64_t warmup_steps_;
  int64_t every_;
  double factor_;
};

/// A config's `train`.
struct Settings {
  /// Also checks the config's top-level keys.
  explicit Settings(const Node& config);

  int64_t epochs;
  int64_t last_epoch;  ///< a refit stops early, on the schedule of all the epochs
  int64_t max_steps;
  int64_t batch_size;
  uint64_t seed;
  bool shuffle;
  std::optional<bool> pipeline;
  int64_t patience;
  std::optional<double> clip_norm;
  Schedule schedule;
  int64_t threads;  ///< 0 for torch's choice
  double checkpoint_seconds;
  int64_t checkpoint_steps;
  double timeout_seconds;
};

/// The keys of `train` that may change when a run is resumed.
inline const Node::Names kResumableKeys = {
    "epochs",   "max_steps",          "patience",         "device",         "threads",
    "pipeline", "checkpoint_seconds", "checkpoint_steps", "timeout_seconds"};

inline c10::Device configured_device(const Node& config, int64_t local_rank = 0) {
  return choose_device(config["train"]["device"].text_or("auto"), "train.device", local_rank);
}

}  // namespace sparseloom::training
