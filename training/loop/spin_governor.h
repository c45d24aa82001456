#pragma once

#include <thread>

namespace sparseloom::training {

/// While it lives, torch's idle threads stop spinning whenever they seem to share their cores.
///
/// On a free machine spinning is the faster way to wait, since a virtual core that sleeps is slow
/// to wake. On a busy one it keeps the awaited thread from running, and can cost thirtyfold.
class SpinGovernor {
 public:
  /// Watches as many threads as the caller's ops use now.
  SpinGovernor();

 private:
  std::jthread watcher_;
};

}  // namespace sparseloom::training
