#pragma once

#include <optional>
#include <vector>

#include "training/model/objectives/evaluation.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

/// What a binary classifier said of each row, kept at four bytes a row for an exact AUC.
class BinaryScores {
 public:
  struct Summary {
    /// Absent when the rows are of one class. A tie counts half.
    std::optional<double> auc;
    /// The true positive rate against the false positive rate.
    Curve roc;
    /// The share of positives against the mean probability, in groups of equal size.
    Curve calibration;
  };

  void add(float logit, bool is_positive) {
    (is_positive ? positive_ : negative_).push_back(logit);
  }
  /// Adds the rows of the other ranks.
  void gather(const Ranks& ranks) {
    positive_ = ranks.concatenate(std::move(positive_));
    negative_ = ranks.concatenate(std::move(negative_));
  }
  Summary summarise();

 private:
  std::vector<float> positive_;
  std::vector<float> negative_;
};

}  // namespace sparseloom::training
