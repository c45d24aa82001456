#pragma once

#include <mutex>
#include <shared_mutex>

namespace sparseloom {

/// Lets many threads read a module's tables, or one change them. Neither side may lock twice.
class TableLock {
 public:
  [[nodiscard]] std::shared_lock<std::shared_mutex> for_reading() {
    const std::lock_guard turn(turnstile_);
    return std::shared_lock(mutex_);
  }

  [[nodiscard]] std::unique_lock<std::shared_mutex> for_writing() {
    const std::lock_guard turn(turnstile_);
    return std::unique_lock(mutex_);
  }

 private:
  std::mutex turnstile_;  // A waiting update holds it, or overlapping lookups would starve it.
  std::shared_mutex mutex_;
};

}  // namespace sparseloom
