// A config's `data.log`, checked.
#pragma once

#include "training/data/spec.h"

namespace sparseloom::training {

/// Fills in `spec.log`, the default split and each feature's side.
void parse_log(const Node& config, DataSpec& spec);

/// Whether the feature is a user's or an item's own id, and so needs no file of attributes.
bool is_own_id(const FeatureSpec& feature, const LogSpec& log);

}  // namespace sparseloom::training
