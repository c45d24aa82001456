#pragma once

#include "training/run/run_folder.h"

namespace sparseloom::training {

/// Trains the config's model into `folder`, and returns the text of its metrics.json.
std::string train(const Node& config, const RunFolder& folder, Start start);

/// Checks the config against its data, and returns a description of the model.
std::string check_config(const Node& config);

}  // namespace sparseloom::training
