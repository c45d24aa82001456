// Work done ahead on another thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "training/config/console.h"

namespace sparseloom::training {

/// Calls `produce` until it returns nothing or throws, and stays a few items ahead of next().
template <typename T>
class Prefetcher {
 public:
  /// Unless it `is_ahead`, next() does the work, which for a few rows is sooner than a thread
  /// starts.
  explicit Prefetcher(std::function<std::optional<T>()> produce, bool is_ahead = true)
      : produce_(std::move(produce)) {
    if (is_ahead) {
      thread_ = std::jthread([this, &console = Console::current()](const std::stop_token& stop) {
        const Console::Scope scope(console);
        run(stop);
      });
    }
  }

  /// Rethrows what `produce` threw, after the items that came before.
  std::optional<T> next() {
    if (!thread_.joinable()) {
      return produce_();
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || finished_; });
    if (ready_.empty()) {
      if (error_) {
        std::rethrow_exception(error_);
      }
      return std::nullopt;
    }
    std::optional<T> item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item;
  }

 private:
  static constexpr size_t kAhead = 3;

  void run(const std::stop_token& stop) {
    try {
      while (std::optional<T> item = produce_()) {
        std::unique_lock lock(mutex_);
        ready_.push_back(std::move(*item));
        changed_.notify_all();
        changed_.wait(lock, stop, [&] { return ready_.size() < kAhead; });
        if (stop.stop_requested()) {
          break;
        }
      }
    } catch (...) {
      error_ = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    finished_ = true;
    changed_.notify_all();
  }

  std::function<std::optional<T>()> produce_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<T> ready_;
  bool finished_ = false;
  std::exception_ptr error_;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace sparseloom::training
