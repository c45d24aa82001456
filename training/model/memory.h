// Whether a model fits, known before it takes any memory.
#pragma once

#include "training/config/node.h"

namespace sparseloom::training {

/// The bytes that this process may have: the machine's, or less if its container or ulimit says so.
double memory_limit();

/// Throws UserError at `culprit` if `bytes` are over that limit.
void check_fits(const Node& culprit, const std::string& what, double bytes,
                const std::string& advice);

}  // namespace sparseloom::training
