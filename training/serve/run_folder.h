// The files of a run; docs/formats.md describes each.
#pragma once

#include <array>
#include <optional>

#include "training/config/node.h"
#include "training/data/dataset.h"
#include "training/io/storage/safetensors.h"

namespace sparseloom::training {

inline constexpr int64_t kRunVersion = 2;

struct RunFolder {
  std::filesystem::path path;
  /// Its model and checkpoints carry this, and it follows from its encoder and config. Format 1 has
  /// none.
  std::string id;
  std::string model_checksum;  ///< of a finished run
  /// Of the files that were there before, by name.
  std::map<std::string, Access> former_access;

  std::filesystem::path manifest() const { return path / "run.json"; }
  std::filesystem::path encoder() const { return path / "encoder.bin"; }
  std::filesystem::path model() const { return path / "model.safetensors"; }
  /// The latest, then the one before it.
  std::array<std::filesystem::path, 2> checkpoints() const {
    return {path / "checkpoint.safetensors", path / "checkpoint.previous.safetensors"};
  }
  /// Where those two and the model keep their tables, if several ranks wrote them.
  std::filesystem::path shards() const { return path / "shards"; }
  /// The shards that exist there, with their drafts.
  std::vector<std::filesystem::path> shard_files() const;
  std::filesystem::path history() const { return path / "metrics.jsonl"; }
  std::filesystem::path events() const { return path / "events.out.tfevents.0.sparseloom"; }
  std::filesystem::path report() const { return path / "report.html"; }
  /// Written last, so it marks a finished run.
  std::filesystem::path metrics() const { return path / "metrics.json"; }
  std::filesystem::path cache() const { return path / "cache"; }

  /// All but the cache. Removed in this order, they never look like a run that they are not.
  std::vector<std::filesystem::path> files() const;

  void remember_access();
  /// For one of the run's files, which keeps the access that it had in the run before.
  Draft draft(const std::filesystem::path& file) const;
  void write(const std::filesystem::path& file, std::string_view bytes) const;

  /// Has the run's "config" and the "fingerprint" of its data.
  Node read_manifest() const;
  /// Refuses that of another run.
  Encoder read_encoder(const Node& manifest) const;
  /// Refuses a model or a checkpoint of another run.
  void check_own(const TensorFile& file) const;
  /// The same folder, with the id and the final model that `manifest` names.
  RunFolder as_in(const Node& manifest) const;
};

/// The metadata key under which a model or a checkpoint has the id of its run.
inline const std::string kRunKey = "run";

}  // namespace sparseloom::training
