// The `init` command: a working config from a look at the data.
#pragma once

#include <string>
#include <vector>

#include "training/config/node.h"

namespace sparseloom::training {

struct InitOptions {
  std::string file;
  std::string label;
  std::string edges;                   ///< --edges, or empty
  std::string node;                    ///< --node, or empty
  std::vector<std::string> ignore;     ///< each --ignore; one may list several, with commas
  std::vector<std::string> keep;       ///< each --keep, likewise; "*" is every column
  std::string test;                    ///< --test, or empty
  std::vector<std::string> columns;    ///< each --columns, likewise: names for a headerless file
  std::vector<std::string> overrides;  ///< each --set; those of `data` also say how to read
};

struct InitialConfig {
  Node config;
  bool has_unread_rows;  ///< that are few enough to read as `train` will

  /// One line for each key of a section, or layer of the model.
  std::string text() const;
};

/// What was left out, and why, goes to standard error.
InitialConfig initial_config(const InitOptions& options);

}  // namespace sparseloom::training
