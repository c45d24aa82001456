#pragma once

#include "training/model/objectives/evaluation.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

/// How well a model orders the rows within each group, such as one user's or one query's.
class GroupScores {
 public:
  /// A row of group 0 is in none.
  void add(const std::vector<uint64_t>& groups, const at::Tensor& scores, const at::Tensor& labels);
  /// Collective. Adds means over the groups whose labels differ.
  void report(const Ranks& ranks, bool has_auc, Evaluation& evaluation);

 private:
  struct Row {
    uint64_t group;
    float score;
    float label;
  };

  std::vector<Row> rows_;
};

}  // namespace sparseloom::training
