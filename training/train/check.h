// What can be known about a config without training it.
#pragma once

#include "training/data/dataset.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

/// Checks the config against its data, and returns a description of the model.
std::string check_config(const Node& config);

/// The same for data that has been read. Refuses a model that would not fit in memory, and
/// allocates none of it.
std::string check_model(const Node& config, const Dataset& dataset, const Ranks& ranks);

/// The part of that check which needs no data.
void check_keys(const Node& config);

std::string describe_rows(const Dataset& dataset);

}  // namespace sparseloom::training
