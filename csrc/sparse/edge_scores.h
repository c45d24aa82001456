#pragma once

#include "csrc/sparse/operands.h"

namespace sparseloom {

/// For each entry, the element of `[B?, length, *heads]` at its row or column.
at::Tensor spread_to_entries(const Pattern& pattern, const at::Tensor& dense, Axis axis);

}  // namespace sparseloom
