// A module's configuration, checked, and with its tables numbered.
#pragma once

#include <sparseloom/embedding.h>

#include "csrc/embedding/lookup/batch.h"

namespace sparseloom {

struct Schema {
  static Schema of(const FeatureConfigs& features, const optim::Optimizer& default_optimizer);

  std::map<std::string, Feature> features;
  std::vector<TableConfig> tables;  // in the order in which the features first name them
  std::vector<double> lookups;      // for each table, the `ids_per_batch` of its features
};

}  // namespace sparseloom
