// Who has which item, for a two-tower model that is trained on rows.
#pragma once

#include "training/data/spec.h"

namespace sparseloom::training {

/// Gives the item's feature the column of its user: `data.user`, or the one that the query's tower
/// shows to be.
void find_owner(const Node& config, DataSpec& spec);

/// That feature; null if the config has no user.
const FeatureSpec* owned_feature(const DataSpec& spec);

}  // namespace sparseloom::training
