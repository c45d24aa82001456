#include "training/train/settings.h"

#include <numbers>

#include "training/model/optimizer.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

Schedule::Schedule(const Node& config)
    : type_(type_of(config).choice_or("constant", {"constant", "step", "linear", "cosine"})) {
  const Node options = options_of(config).allow_keys({"type", "warmup_steps", "every", "factor"});
  warmup_steps_ = options["warmup_steps"].integer_or(0, 0);
  every_ = type_ == "step" ? config["every"].integer(1) : 1;
  factor_ = options["factor"].number_or(type_ == "step" ? 0.5 : 0, 0, 1);
}

double Schedule::factor(int64_t step, int64_t total_steps) const {
  if (step < warmup_steps_) {
    return (step + 1.0) / warmup_steps_;
  }
  if (type_ == "constant") {
    return 1;
  }
  if (type_ == "step") {
    const int64_t drops = (step - warmup_steps_) / every_;
    return std::pow(factor_, drops);
  }
  const double done = 1.0 * (step - warmup_steps_) / (total_steps - warmup_steps_);
  const double left = type_ == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return factor_ + (1 - factor_) * left;
}

Settings::Settings(const Node& config) : schedule(config["train"]["schedule"]) {
  config.allow_keys(
      {"$schema", "version", "data", "tables", "features", "model", "loss", "optimizer", "train"});
  const Node train =
      config["train"].allow_keys({"batch_size", "seed", "shuffle", "monitor", "clip_norm",
                                  "schedule", "precision", "from", "refit"},
                                 kResumableKeys);
  epochs = train["epochs"].integer_or(10, 1, 1'000'000);
  last_epoch = train["refit"].is_number() ? train["refit"].integer(1, epochs) : epochs;
  max_steps = train["max_steps"].integer_or(Node::kMaxInteger, 1);
  batch_size = train["batch_size"].integer_or(256, 1, 1 << 24);
  seed = train["seed"].integer_or(0, 0);
  shuffle = train["shuffle"].boolean_or(true);
  if (train["pipeline"]) {
    pipeline = train["pipeline"].boolean();
  }
  patience = train["patience"].integer_or(Node::kMaxInteger, 1);
  if (train["clip_norm"]) {
    clip_norm = train["clip_norm"].number(1e-30);
  }
  threads = train["threads"].integer_or(0, 1, 1024);
  checkpoint_seconds = train["checkpoint_seconds"].number_or(60, 0);
  checkpoint_steps = train["checkpoint_steps"].integer_or(Node::kMaxInteger, 1);
  timeout_seconds = train["timeout_seconds"].number_or(Ranks::kDefaultTimeout.count(), 1, 1e6);
}

}  // namespace sparseloom::training
