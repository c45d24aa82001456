#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "training/io/values/format.h"

namespace sparseloom::training {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  void restart() { start_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// Shows on standard error how far training is: a bar on a terminal, a line now and then elsewhere.
class Progress {
 public:
  Progress(int64_t rows_per_epoch, int64_t epochs);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase(); }

  void count(int64_t rows) { rows_seen_ += rows; }
  /// Whether `show` has been silent for long enough. Ask first: a loss on a GPU costs a wait.
  bool is_due() const;
  /// `epoch` counts from 0.
  void show(int64_t epoch, int64_t rows_done, double loss);
  /// A line that stays.
  void print(const std::string& line);

 private:
  void erase();

  int64_t rows_per_epoch_;
  int64_t epochs_;
  bool on_terminal_;
  bool bar_is_drawn_ = false;
  int64_t rows_seen_ = 0;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace sparseloom::training
