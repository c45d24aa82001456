#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "training/model/ranks.h"

namespace c10d {
class Store;
}

namespace sparseloom::training {

/// Ends every rank's process when one fails, dies or stalls, with a message that names that one.
///
/// A broken collective does not say whose fault it is, and a rank may be blocked in one. So a
/// thread on each rank keeps in touch through the group's store. It shows a heartbeat and watches
/// that of the next rank. On any alarm all threads say how their rank is, and agree on a verdict.
class Watchdog {
 public:
  struct Failure {
    int status = 1;
    std::string message;
    bool is_lost_contact = false;  ///< and so only the symptom of another rank's fault
  };

  /// Whether the error is that of a collective which broke off or timed out.
  static bool is_lost_contact(const std::exception& error);

  /// Collective.
  explicit Watchdog(Ranks ranks);

  /// Reports this rank's failure, and ends the process once the others know of it.
  [[noreturn]] void fail(Failure failure);
  /// Collective; for a job that has succeeded.
  void finish();

 private:
  void watch(const std::stop_token& stop);
  /// A call to a store whose host is frozen never returns, so `watch` is watched in turn.
  void watch_store(const std::stop_token& stop);
  /// False if the job ends well.
  bool wait_for_alarm(const std::stop_token& stop);
  std::string own_state();
  /// Each rank's state, or nothing for one that does not answer.
  std::vector<std::string> roll_call();
  Failure verdict(const std::vector<std::string>& states) const;
  std::string name_of(size_t rank) const;
  [[noreturn]] void exit_without_store();
  /// Prints the message unless it is empty. The first caller wins.
  [[noreturn]] void exit_with(const Failure& failure);

  Ranks ranks_;
  c10d::Store& store_;
  std::vector<std::string> hosts_;
  std::mutex mutex_;
  std::condition_variable_any failed_;
  std::optional<Failure> failure_;
  std::mutex exit_mutex_;
  std::atomic<bool> store_answered_ = false;
  // Last, so that they start after the rest exists and are joined first.
  std::jthread thread_;
  std::jthread store_thread_;
};

}  // namespace sparseloom::training
