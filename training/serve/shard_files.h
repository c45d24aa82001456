// Saved state in several files. Each rank writes its tables to a shard, named for its contents. The
// leader then writes the main file, which lists the shards, so a state counts only once it is
// whole.
#pragma once

#include "training/io/storage/safetensors.h"
#include "training/model/ranks.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

/// Collective. Returns the list for the main file's metadata, once all shards are on the disk.
std::string write_shards(const RunFolder& folder, const Ranks& ranks, int64_t step,
                         const NamedTensors& tensors);

/// Collective. Calls `copy_from` with the tensors of a main file and then of each of its shards,
/// mapped. The ranks share the work of verifying them, and all throw DamagedFile if one is bad.
void read_parts(const RunFolder& folder, const Ranks& ranks, const TensorFile& main,
                c10::function_ref<void(std::span<const NamedTensors>)> copy_from);

/// Those that no model or checkpoint lists. No rank may be writing one.
void remove_unlisted_shards(const RunFolder& folder);

/// Collective. If `action` throws DamagedFile on any rank, this does on all.
void agree_on_damage(const Ranks& ranks, c10::function_ref<void()> action);

}  // namespace sparseloom::training
