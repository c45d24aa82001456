// The `init` command: a working config from a look at the data.
#pragma once

#include "training/config/node.h"
#include "training/init/options.h"

namespace sparseloom::training {

struct InitialConfig {
  Node config;
  bool has_unread_rows;  ///< that are few enough to read as `train` will

  // What a contest needs to know of a table. Graphs and logs have no rows here.
  int64_t rows = 0;                             ///< that were looked at
  int64_t outputs = 1;                          ///< of the model
  std::vector<std::string> whole_numbers = {};  ///< the quantities that could be ids

  /// One line for each key of a section, or layer of the model.
  std::string text() const;
};

/// What was left out, and why, goes to standard error.
InitialConfig initial_config(const InitOptions& options);

}  // namespace sparseloom::training
