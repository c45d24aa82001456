// From a config's `tables` to the embedding engine's settings.
#pragma once

#include <sparseloom/table_config.h>

#include <filesystem>

#include "training/config/node.h"
#include "training/data/dataset.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

enum class Purpose {
  kTraining,
  kInference,  ///< no optimizer state, and no initial values, since weights are loaded next
  kChecking,   ///< tables of one row stand in for the real ones, and layers take no memory
};

struct ModelOptions {
  Purpose purpose = Purpose::kTraining;
  at::Device device = at::kCPU;
  /// Where tables with `"memory": "mapped"` keep their nameless files.
  std::filesystem::path scratch_folder;
  /// Over which the tables are spread. Each holds all of the layers.
  Ranks ranks;
  int64_t batch_size = 1;  ///< on all ranks together; it guides the placement of tables
};

struct TablePlan {
  std::shared_ptr<const TableConfig> config;
  int64_t rows = 0;
  /// Of the weights and the optimizer's state, in training.
  double bytes = 0;
};

/// The keys of a table that say where it lives, which may change when a run is resumed.
inline const Node::Names kPlacementKeys = {"placement", "rank"};

/// In the order of the schema's tables.
std::vector<TablePlan> plan_tables(const Node& config, const Schema& schema,
                                   const ModelOptions& options);

}  // namespace sparseloom::training
