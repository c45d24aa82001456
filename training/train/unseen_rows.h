// Hidden ids teach a table's row 0 what to expect of a new id, but a step sees only a few of them.
// So the row wanders, and where an id says much, a new one's prediction wanders by tenths.
#pragma once

#include "training/model/objectives/objective.h"

namespace sparseloom::training {

/// Moves those rows to where they best fit a sample of the training rows with their ids hidden.
/// Every rank does the same work on the same rows.
class UnseenRows {
 public:
  UnseenRows(Model& model, const Objective& objective, const Schema& schema, const Splits& splits);

  /// Calls `use` with the rows settled, and puts them back, so that training goes on as it would.
  void while_settled(c10::function_ref<void()> use);

 private:
  struct Table {
    std::vector<size_t> features;  ///< those with one id for each row
    at::Tensor row;                ///< a view of row 0; undefined if another rank has it
    at::Tensor hidden;             ///< the rows of the sample in which its ids are hidden
  };

  /// For each table, the gradient of its row from each of those examples, on the CPU.
  std::vector<at::Tensor> gradients();
  void settle(const std::vector<at::Tensor>& starts);

  Model& model_;
  const Objective& objective_;
  Examples sample_;
  std::vector<Table> tables_;
};

}  // namespace sparseloom::training
