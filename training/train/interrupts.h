// Signals are handled only in a process that is ours, and not in one that merely calls us.
#pragma once

#include <csignal>

#include "training/config/console.h"

namespace sparseloom::training {

/// Without this call, nothing below touches a handler.
void take_over_signals();

/// So that a launcher which stops all ranks does not cut this one's last message short.
void ignore_termination();

/// While it lives, Ctrl-C and SIGTERM are only noted, so that training can save and stop.
class InterruptGuard {
 public:
  InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard();

  /// By a signal, or through the console.
  static bool was_interrupted();

 private:
  struct sigaction former_sigint_{};
  struct sigaction former_sigterm_{};
};

}  // namespace sparseloom::training
