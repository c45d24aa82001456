#pragma once

#include "training/cli/command_line.h"
#include "training/serve/predictor.h"

namespace sparseloom::training {

const std::vector<Command>& all_commands();

/// Runs a command on a run that is open, and returns what it would print. `argv` is the command's
/// name, and then its flags as "NAME=VALUE".
std::string serve(Predictor& run, std::span<char*> argv);

}  // namespace sparseloom::training
