#include "training/data/splitter.h"

#include <algorithm>
#include <cmath>

namespace sparseloom::training {

bool Splitter::holds_out_rows() const {
  return spec_->splits[1].fraction > 0 || spec_->splits[2].fraction > 0;
}

void Splitter::count(const Rows& rows) {
  for (int64_t row = 0; row < rows.size; ++row) {
    ++marked_[static_cast<size_t>(rows.splits[row])];
    if (spec_->split_by_time && rows.splits[row] == Split::kTrain) {
      times_.push_back(rows.times[row]);
    }
  }
}

void Splitter::plan() {
  if (marked_[0] == 0) {
    throw UserError("data.train: ", spec_->splits[0].files[0], " has no rows to train on");
  }
  left_[0] = marked_[0];
  for (const size_t split : {2, 1}) {
    const auto& [files, fraction] = spec_->splits[split];
    if (marked_[split] > 0 && (fraction > 0 || !files.empty())) {
      throw UserError("data.", kSplitNames[split], ": the column in data.split already marks ",
                      kSplitNames[split], " rows; remove one of the two keys");
    }
    const double share = fraction * static_cast<double>(marked_[0]);
    left_[split] = fraction > 0 ? std::max<int64_t>(1, std::llround(share)) : 0;
    left_[0] -= left_[split];
    if (left_[0] <= 0) {
      throw UserError("data.", kSplitNames[split], ": leaves none of the ", marked_[0],
                      " rows for training");
    }
  }
  if (spec_->split_by_time) {
    std::ranges::sort(times_);
    times_.push_back(INFINITY);
    first_time_ = {times_[0], times_[left_[0]], times_[left_[0] + left_[1]]};
    times_ = std::vector<double>();
    if (first_time_[1] == first_time_[0] || (left_[1] > 0 && first_time_[1] == first_time_[2])) {
      throw UserError("data.split_by_time: too many rows have the same time to split them by it");
    }
  }
}

void Splitter::assign(Rows& rows) {
  for (int64_t row = 0; row < rows.size; ++row) {
    if (rows.splits[row] != Split::kTrain) {
      continue;
    }
    size_t split = 0;
    if (spec_->split_by_time) {
      split = rows.times[row] >= first_time_[2] ? 2 : rows.times[row] >= first_time_[1] ? 1 : 0;
    } else {
      // Drawing without replacement gives each split exactly its size.
      const auto draw = static_cast<int64_t>(random_.below(left_[0] + left_[1] + left_[2]));
      split = draw < left_[2] ? 2 : draw < left_[2] + left_[1] ? 1 : 0;
      --left_[split];
    }
    rows.splits[row] = static_cast<Split>(split);
  }
}

}  // namespace sparseloom::training
