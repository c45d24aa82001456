// All that training needs to go on. Saving and loading are collective.
#pragma once

#include "training/serve/stored_state.h"

namespace sparseloom::training {

/// With the model's state, all that decides how training goes on.
struct Position {
  int64_t step = 0;
  int64_t epoch = 0;  ///< how many are complete
  // Of the epoch in progress.
  int64_t batch = 0;
  int64_t rows = 0;
  double loss_sum = 0;

  int64_t best_epoch = 0;  ///< from 1
  double best_cost = INFINITY;
};

/// Keeps the checkpoint before it too. Throws, and changes neither, if the state is not finite.
void save_checkpoint(const RunFolder& folder, const Model& model, const Position& position);
/// From the latest checkpoint that is whole; the start if there is none at all.
Position load_checkpoint(const RunFolder& folder, Model& model);

}  // namespace sparseloom::training
