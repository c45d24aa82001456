#include "training/distributed/core_binding.h"

#include <ATen/Parallel.h>

#include <filesystem>

namespace sparseloom::training {
namespace {

/// `count` of the cores, after the first `skipped`.
cpu_set_t share_of(const cpu_set_t& cores, int64_t skipped, int64_t count) {
  cpu_set_t share{};
  for (int core = 0; core < CPU_SETSIZE && CPU_COUNT(&share) < count; ++core) {
    if (CPU_ISSET(core, &cores) && skipped-- <= 0) {
      CPU_SET(core, &share);
    }
  }
  return share;
}

/// Threads that start later inherit both settings. Policies other than `from_policy` stay.
void move_threads(const cpu_set_t& cores, int from_policy, int to_policy) {
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    const pid_t thread = std::stoi(task->path().filename());
    sched_setaffinity(thread, sizeof(cores), &cores);
    if (const sched_param priority{}; sched_getscheduler(thread) == from_policy) {
      sched_setscheduler(thread, to_policy, &priority);
    }
  }
}

}  // namespace

CoreBinding::CoreBinding(const Ranks& ranks) {
  const int64_t threads = at::get_num_threads();
  cpu_set_t cores{};
  if (ranks.local_size() > 1 && sched_getscheduler(0) == SCHED_OTHER &&
      sched_getaffinity(0, sizeof(cores), &cores) == 0 &&
      CPU_COUNT(&cores) == ranks.local_size() * threads) {
    former_cores_ = cores;
    move_threads(share_of(cores, ranks.local_rank() * threads, threads), SCHED_OTHER, SCHED_BATCH);
  }
}

CoreBinding::~CoreBinding() {
  if (former_cores_) {
    move_threads(*former_cores_, SCHED_BATCH, SCHED_OTHER);
  }
}

}  // namespace sparseloom::training
