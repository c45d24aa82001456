// The config that `init` gives to a log.
#pragma once

#include "training/config/node.h"
#include "training/init/options.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {

/// Reads all the rows, as `train` will. The overrides are heeded, but not applied.
Json config_for_log(const InitOptions& options, const FileOptions& files);

}  // namespace sparseloom::training
