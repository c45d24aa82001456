#pragma once

#include <sparseloom/table_config.h>

namespace sparseloom {

/// The `[len(ids), dim]` starting values of these ids' rows, in float64 or float32 on the CPU.
at::Tensor initial_rows(const TableConfig& config, uint64_t seed, const at::Tensor& ids);

}  // namespace sparseloom
