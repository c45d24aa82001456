#pragma once

#include "training/init/init.h"

namespace sparseloom::training {

/// Trains a few variations of a table's config on a sample of its rows, and returns the one that
/// does best on their validation rows. With too few rows to tell, that is the config itself.
Node hold_contest(const InitialConfig& initial);

}  // namespace sparseloom::training
