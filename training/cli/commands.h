#pragma once

#include "training/cli/command_line.h"

namespace sparseloom::training {

const std::vector<Command>& all_commands();

}  // namespace sparseloom::training
