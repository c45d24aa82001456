// The tables' state as parts, from which any rank of any plan takes the rows that it holds.
#pragma once

#include <sparseloom/embedding.h>

#include "csrc/embedding/table/table.h"

namespace sparseloom {

/// Leaves out the tables that are not sharded, unless `with_replicas`.
NamedTensors state_of(std::span<const Table> tables, bool with_replicas);

/// One part for each bucket that a dynamic table holds.
std::vector<NamedTensors> bucket_parts_of(const Table& table);

/// Checks the parts. The result loads them, and cannot be refused.
std::function<void()> prepare_load(std::span<Table> tables, std::span<const NamedTensors> parts,
                                   bool assign);

}  // namespace sparseloom
