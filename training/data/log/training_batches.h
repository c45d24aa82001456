// An epoch over a log.
#pragma once

#include "training/data/encoding.h"
#include "training/data/options.h"
#include "training/data/unseen.h"

namespace sparseloom::training {

/// What a config's `loss` says about the items that a target is set against.
struct Contrast {
  explicit Contrast(const Node& loss);

  int64_t negatives;
  bool includes_seen;
};

/// A user's training rows are cut into runs, each of which is a sequence or one query's targets. A
/// batch has a fixed number of runs, so that it has `batch_size` targets on average. Every rank
/// makes the same batches and draws the same negatives, and takes its share of the runs.
class LogTraining {
 public:
  LogTraining(std::shared_ptr<const Encoding> encoding, Contrast contrast, IdHider hider);

  int64_t targets() const { return targets_; }
  int64_t batches(int64_t batch_size) const;
  /// The stream must not outlive this.
  std::function<std::optional<Batch>()> epoch(const StreamOptions& options) const;

 private:
  class Epoch;
  /// Places in a user's training items.
  struct Cut {
    int32_t first;
    int32_t end;
  };

  std::vector<Cut> cuts_of(int32_t rows) const;
  int64_t targets_in(Cut cut) const;
  int64_t runs_in_a_batch(int64_t batch_size) const;

  std::shared_ptr<const Encoding> encoding_;
  const LogSpec& spec_;
  Contrast contrast_;
  IdHider hider_;
  bool has_user_attributes_;
  int64_t runs_ = 0;
  int64_t targets_ = 0;
  std::vector<int32_t> trained_items_;
  std::vector<double> cumulative_weights_;  // by which those are drawn
};

}  // namespace sparseloom::training
