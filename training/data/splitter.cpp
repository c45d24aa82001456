#include "training/data/splitter.h"

#include <algorithm>
#include <cmath>

namespace sparseloom::training {

bool Splitter::holds_out_rows() const {
  return spec_->splits[1].fraction > 0 || spec_->splits[2].fraction > 0;
}

/// A row without a time is not known to be among the latest. A group has a random one.
double Splitter::time_of(const Rows& rows, int64_t row) const {
  if (spec_->split_by_group) {
    return static_cast<double>(Random(spec_->seed, rows.groups[row]).next());
  }
  return std::isnan(rows.times[row]) ? -INFINITY : rows.times[row];
}

void Splitter::count(const Rows& rows) {
  for (int64_t row = 0; row < rows.size; ++row) {
    ++marked_[static_cast<size_t>(rows.splits[row])];
    if (is_ordered() && rows.splits[row] == Split::kTrain) {
      times_.push_back(time_of(rows, row));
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
  if (is_ordered()) {
    std::ranges::sort(times_);
    // Each split starts with the first of the rows of its time, but leaves some to the one before.
    auto start = times_.begin();
    for (const size_t split : {1, 2}) {
      if (left_[split] == 0) {
        continue;
      }
      const auto earliest = std::upper_bound(start, times_.end(), *start);
      if (earliest == times_.end()) {
        throw UserError(
            spec_->split_by_group
                ? "data.split_by_group: there are too few groups to hold one out"
                : "data.split_by_time: too many rows have the same time to split them by it");
      }
      start = std::max(earliest, times_.end() - left_[2] - (split == 1 ? left_[1] : 0));
      first_time_[split] = *start;
    }
    times_ = std::vector<double>();
  }
}

void Splitter::assign(Rows& rows) {
  for (int64_t row = 0; row < rows.size; ++row) {
    if (rows.splits[row] != Split::kTrain) {
      continue;
    }
    size_t split = 0;
    if (is_ordered()) {
      const double time = time_of(rows, row);
      split = time >= first_time_[2] ? 2 : time >= first_time_[1] ? 1 : 0;
    } else {
      // Drawing without replacement gives each split exactly its size.
      const auto draw = static_cast<int64_t>(random_.below(left_[0] + left_[1] + left_[2]));
      split = draw < left_[2] ? 2 : draw < left_[2] + left_[1] ? 1 : 0;
      --left_[split];
    }
    rows.splits[row] = static_cast<Split>(split == 1 && spec_->trains_on_valid ? 0 : split);
  }
}

SplitRows::SplitRows(const Encoding& encoding, const Input& input, const ParseOptions& options) {
  if (options.role == FileRole::kTraining && Splitter(encoding.spec).holds_out_rows()) {
    splitter_.emplace(encoding.spec);
    for (RowParser first(encoding, input, options);
         const std::optional<Rows> rows = first.next();) {
      splitter_->count(*rows);
    }
    splitter_->plan();
  }
  parser_.emplace(encoding, input, options);
}

std::optional<Rows> SplitRows::next() {
  std::optional<Rows> rows = parser_->next();
  if (rows && splitter_) {
    splitter_->assign(*rows);
  }
  return rows;
}

}  // namespace sparseloom::training
