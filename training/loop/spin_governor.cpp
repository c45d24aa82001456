#include "training/loop/spin_governor.h"

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include <condition_variable>
#include <mutex>

namespace sparseloom::training {
namespace {

using Seconds = std::chrono::duration<double>;

/// How long the threads spin before they are judged.
constexpr Seconds kTrialTime(0.1);
/// The time without spinning doubles after each trial that fails.
constexpr Seconds kShortestRest(0.2);
constexpr Seconds kLongestRest(4);

void sleep_unless_stopped(const std::stop_token& stop, Seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
}

struct ProcessUsage {
  ProcessUsage() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    for (const timeval& time : {usage.ru_utime, usage.ru_stime}) {
      processor_time += std::chrono::seconds(time.tv_sec) + std::chrono::microseconds(time.tv_usec);
    }
    preemptions = usage.ru_nivcsw;
  }

  std::chrono::steady_clock::time_point when = std::chrono::steady_clock::now();
  Seconds processor_time{};
  int64_t preemptions = 0;
};

/// Spinning threads use their cores fully, unless they share them. One shared core loses half,
/// and changes hands several times in a trial.
bool must_share_cores(const std::stop_token& stop, int threads) {
  const ProcessUsage before;
  sleep_unless_stopped(stop, kTrialTime);
  const ProcessUsage after;
  const double cores = (after.processor_time - before.processor_time) / (after.when - before.when);
  return cores < threads - 0.3 && after.preemptions - before.preemptions >= 4;
}

/// OpenMP has no call for this, but it all but stops spinning while it has more threads than cores.
/// So a team of sleepers makes up that number. It ends with the thread that started it.
void stop_spinning(const std::stop_token& stop, [[maybe_unused]] int sleepers, Seconds time) {
  std::thread([&] {
    pthread_setname_np(pthread_self(), "spin-governor");
#pragma omp parallel num_threads(sleepers)
    sleep_unless_stopped(stop, time);
  }).join();
}

int usable_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  return CPU_COUNT(&cores);
}

}  // namespace

SpinGovernor::SpinGovernor() {
  const int threads = at::get_num_threads();
  const int spare_cores = std::max(usable_cores() - threads, 0);
  // With most cores to spare, sharing is unlikely, and the sleepers might exceed a limit on
  // threads.
  if (threads == 1 || spare_cores > threads) {
    return;
  }
  watcher_ = std::jthread([=](const std::stop_token& stop) {
    for (Seconds rest = kShortestRest; !stop.stop_requested();) {
      if (must_share_cores(stop, threads)) {
        stop_spinning(stop, spare_cores + 2, rest);
        rest = std::min(2 * rest, kLongestRest);
      } else {
        rest = kShortestRest;
      }
    }
  });
}

}  // namespace sparseloom::training
