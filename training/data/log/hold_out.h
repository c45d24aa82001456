// Which of a user's rows are for training.
#pragma once

#include "training/data/log/read_clicks.h"

namespace sparseloom::training {

class HoldOut {
 public:
  /// After the reader has had all the training rows.
  explicit HoldOut(ClickReader& reader);

  /// Orders one user's clicks, drops those that say nothing new, and gives each its split.
  void assign(std::string_view user, std::vector<Click>& clicks);
  int64_t dropped() const { return dropped_; }
  int64_t outdated() const { return outdated_; }

 private:
  void drop_repeats(std::vector<Click>& clicks);
  /// Moves the last `count` of the training clicks to a split, but leaves the first.
  static void take_last(std::span<Click>& training, int64_t count, Split split);

  const DataSpec& spec_;
  const LogSpec& log_;
  bool holds_out_last_;
  std::array<double, 3> first_time_ = {-INFINITY, INFINITY, INFINITY};
  int64_t dropped_ = 0;
  int64_t outdated_ = 0;
};

}  // namespace sparseloom::training
