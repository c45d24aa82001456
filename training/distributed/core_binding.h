#pragma once

#include <sched.h>

#include <optional>

#include "training/distributed/ranks.h"

namespace sparseloom::training {

/// If the threads of this host's ranks exactly fill its cores, keeps each rank on cores of its own,
/// while it lives. Otherwise, and where the system refuses, it does nothing.
///
/// With no core to spare, a thread of Gloo that wakes displaces one that computes, perhaps another
/// rank's, which then moves and loses its cache. If the displaced one holds Gloo's lock, the waker
/// also spins for a time slice. So bound threads wait for their turn.
class CoreBinding {
 public:
  /// Counts as many threads for each rank as the caller's ops use now.
  explicit CoreBinding(const Ranks& ranks);
  CoreBinding(const CoreBinding&) = delete;
  CoreBinding& operator=(const CoreBinding&) = delete;
  ~CoreBinding();

 private:
  struct Schedule {
    cpu_set_t cores{};
    int policy = SCHED_OTHER;

    static Schedule of(pid_t thread);
    /// In the threads of this process that have it. A calling program may have given some their
    /// own.
    void replace_with(const Schedule& other) const;
  };

  Schedule free_;
  std::optional<Schedule> bound_;
};

}  // namespace sparseloom::training
