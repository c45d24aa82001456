// Whether a model fits, known before it takes any memory.
#pragma once

#include <c10/core/Device.h>

#include "training/config/node.h"

namespace sparseloom::training {

/// Throws UserError at `culprit` if `bytes` are more than the device has. For the CPU, that is the
/// machine's memory, or less if its container or ulimit says so.
void check_fits(const Node& culprit, const std::string& what, double bytes,
                const std::string& advice, c10::Device device = c10::kCPU);

}  // namespace sparseloom::training
