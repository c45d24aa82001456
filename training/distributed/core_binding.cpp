#include "training/distributed/core_binding.h"

#include <ATen/Parallel.h>

#include <filesystem>
#include <fstream>

namespace sparseloom::training {
namespace {

/// Zero where the system does not say.
int topology_of(int core, const std::string& key) {
  int number = 0;
  std::ifstream("/sys/devices/system/cpu/cpu" + std::to_string(core) + "/topology/" + key) >>
      number;
  return number;
}

/// The `index`th group of `count` cores. Those of one socket, and of one physical core, go
/// together.
cpu_set_t share_of(const cpu_set_t& cores, size_t index, size_t count) {
  std::vector<std::array<int, 3>> places;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) {
      places.push_back(
          {topology_of(core, "physical_package_id"), topology_of(core, "core_id"), core});
    }
  }
  std::ranges::sort(places);
  cpu_set_t share{};
  for (size_t i = 0; i < places.size(); ++i) {
    if (i / count == index) {
      CPU_SET(places[i].back(), &share);
    }
  }
  return share;
}

}  // namespace

CoreBinding::Schedule CoreBinding::Schedule::of(pid_t thread) {
  Schedule schedule{.policy = sched_getscheduler(thread)};
  sched_getaffinity(thread, sizeof(cpu_set_t), &schedule.cores);
  return schedule;
}

// Threads that start later inherit the schedule of the one that starts them.
void CoreBinding::Schedule::replace_with(const Schedule& other) const {
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    const pid_t thread = std::stoi(task->path().filename());
    if (const Schedule own = of(thread); own.policy == policy && CPU_EQUAL(&own.cores, &cores)) {
      const sched_param no_priority{};
      sched_setaffinity(thread, sizeof(cpu_set_t), &other.cores);
      sched_setscheduler(thread, other.policy, &no_priority);
    }
  }
}

CoreBinding::CoreBinding(const Ranks& ranks) : free_(Schedule::of(0)) {
  const int64_t threads = at::get_num_threads();
  if (ranks.local_size() > 1 && free_.policy == SCHED_OTHER &&
      CPU_COUNT(&free_.cores) == ranks.local_size() * threads) {
    bound_ = {share_of(free_.cores, ranks.local_rank(), threads), SCHED_BATCH};
    free_.replace_with(*bound_);
  }
}

CoreBinding::~CoreBinding() {
  if (bound_) {
    bound_->replace_with(free_);
  }
}

}  // namespace sparseloom::training
