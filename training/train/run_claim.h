#pragma once

#include "training/serve/run_folder.h"

namespace sparseloom::training {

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
  /// Whether there is a checkpoint to go on from, and so an encoder.
  bool continues() const { return continues_; }
  /// The id that the run has, or will have with this encoder.
  std::string id(const Encoder& encoder) const;
  /// Clears away what this start replaces, and records the config and the encoder.
  void begin(const Encoder& encoder);
  /// Records which model is the final one.
  void finish();

 private:
  void check_is_run() const;
  void check_same_run() const;

  RunFolder folder_;
  Node config_;
  Fingerprint fingerprint_;
  Node manifest_;
  bool made_folder_;
  bool continues_ = false;
  bool is_finished_ = false;
  std::optional<LockFile> lock_;
};

}  // namespace sparseloom::training
