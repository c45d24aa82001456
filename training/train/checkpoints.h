// Saving and loading are collective. What any number of ranks saved, any other number can load.
#pragma once

#include "training/model/model.h"
#include "training/serve/run_folder.h"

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

void save_weights(const RunFolder& folder, const Model& model, int64_t epoch, int64_t step);
/// Not collective. Throws if they could not be loaded.
void verify_weights(const RunFolder& folder);
/// Returns the epoch that they are from.
int64_t load_weights(const RunFolder& folder, Model& model);

}  // namespace sparseloom::training
