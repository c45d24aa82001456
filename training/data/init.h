// The `init` command: a working config from a look at the data.
#pragma once

#include <string>
#include <vector>

namespace sparseloom::training {

struct InitOptions {
  std::string file;
  std::string label;
  std::vector<std::string> ignore;     ///< each --ignore; one may list several, with commas
  std::string test;                    ///< --test, or empty
  std::vector<std::string> columns;    ///< each --columns, likewise: names for a headerless file
  std::vector<std::string> overrides;  ///< each --set; those of `data` also say how to read
};

/// The config's text. What was left out, and why, goes to standard error.
std::string initial_config(const InitOptions& options);

}  // namespace sparseloom::training
