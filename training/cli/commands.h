#pragma once

#include "training/cli/command_line.h"
#include "training/serve/predictor.h"

namespace sparseloom::training {

const std::vector<Command>& all_commands();

/// Runs a command on a run that is open, and returns what it would print.
std::string serve(Predictor& run, const Arguments& arguments);

}  // namespace sparseloom::training
