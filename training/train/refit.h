// Training twice: to learn for how long, and then on the validation rows too.
#pragma once

#include "training/train/train.h"

namespace sparseloom::training {

/// `train`, after a first run in a folder inside this one that is removed at the end, if
/// `train.refit` is true. A config that would stop early but has no validation rows is refitted
/// too, since it would otherwise overfit.
std::string train_and_refit(const Node& given, const RunFolder& folder, Start start,
                            const Ranks& ranks);

}  // namespace sparseloom::training
