#pragma once

#include "training/model/objectives/evaluation.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

struct EpochRecord {
  int64_t epoch;  ///< from 1
  int64_t step;
  double seconds;
  double rows_per_second;
  double learning_rate;  ///< of the dense layers, at the epoch's last step
  double loss;
  std::optional<Evaluation> valid;
};

/// Writes each epoch to metrics.jsonl and to the TensorBoard file.
class History {
 public:
  /// Keeps the folder's first `epochs` records, since a resumed run does the later ones again.
  History(const RunFolder& folder, int64_t epochs);

  void add(const EpochRecord& epoch);
  const std::vector<Node>& records() const { return records_; }

 private:
  std::vector<Node> records_;
  std::optional<File> lines_;
  std::optional<File> events_;
};

}  // namespace sparseloom::training
