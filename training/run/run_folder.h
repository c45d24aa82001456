// The files of a run; docs/formats.md describes each.
#pragma once

#include <array>
#include <optional>

#include "training/config/node.h"
#include "training/data/cache_options.h"
#include "training/run/files.h"

namespace sparseloom::training {

struct RunFolder {
  std::filesystem::path path;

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

  /// Has the run's "config" and the "fingerprint" of its data.
  Node read_manifest() const;
};

enum class Start { kNew, kResume, kOverwrite };

/// The right to train in a folder, which one process has at a time.
class RunClaim {
 public:
  /// Refuses a start that would lose work unasked, or resume with another config or other data.
  /// Changes no run.
  RunClaim(RunFolder folder, Start start, Node config, Fingerprint fingerprint);
  RunClaim(const RunClaim&) = delete;
  RunClaim& operator=(const RunClaim&) = delete;
  ~RunClaim();

  /// Whether the run has already done all that the config asks.
  bool is_finished() const { return is_finished_; }
  const Fingerprint& fingerprint() const { return fingerprint_; }
  /// Clears away what this start replaces, and records the config.
  void begin();

 private:
  void check_same_run() const;

  RunFolder folder_;
  Node config_;
  Fingerprint fingerprint_;
  bool made_folder_;
  bool continues_ = false;
  bool is_finished_ = false;
  std::optional<File> lock_;
};

}  // namespace sparseloom::training
