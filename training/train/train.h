#pragma once

#include "training/model/ranks.h"
#include "training/train/run_claim.h"

namespace sparseloom::training {

/// Trains the config's model into `folder`, and returns the text of its metrics.json. The
/// leader reads the data files and looks after the folder, which all ranks must see. The
/// validation figures among `earlier` metrics stand in for its own.
std::string train(const Node& config, RunFolder folder, Start start, const Ranks& ranks,
                  const Node& earlier = {});

/// From that text: a sentence if the model does no better than the most popular items, or "".
std::string verdict_on(const std::string& metrics, const Node& config);

}  // namespace sparseloom::training
