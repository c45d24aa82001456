// What is learned from a stream of numbers, in constant memory.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "training/io/storage/hash.h"

namespace sparseloom::training {

/// Without a branch, since no predictor learns which values are missing.
inline double zero_if_nan(double value) {
  return std::bit_cast<double>(std::bit_cast<int64_t>(value) & -int64_t{!std::isnan(value)});
}

/// Mean and standard deviation. Sums are taken about the first value, so that a large mean does not
/// swamp a small spread.
class Moments {
 public:
  /// NaN is left out.
  void add(double value) {
    if (count_ == 0) {
      origin_ = value;
    }
    const double difference = zero_if_nan(value - origin_);
    count_ += std::isnan(value) ? 0 : 1;
    sum_ += difference;
    squares_ += difference * difference;
  }

  int64_t count() const { return count_; }
  double mean() const { return count_ == 0 ? 0 : origin_ + sum_ / count_; }
  double stddev() const {
    return count_ == 0 ? 0 : std::sqrt(std::fmax(squares_ - sum_ * sum_ / count_, 0) / count_);
  }

 private:
  int64_t count_ = 0;
  double origin_ = 0;
  double sum_ = 0;
  double squares_ = 0;
};

/// Quantiles of a uniform sample.
class Quantiles {
 public:
  void add(double value);
  int64_t count() const { return static_cast<int64_t>(count_); }

  /// Where each bucket but the first starts. The most common value gets a bucket to itself and is
  /// left out of the quantiles, which would otherwise collapse on a column that is mostly zero.
  std::vector<double> boundaries(int64_t buckets) const;

 private:
  static constexpr size_t kSampleSize = 1 << 16;

  std::vector<double> sample_;
  uint64_t count_ = 0;
  Random random_{0};
};

/// A logarithm that takes zero and negative numbers too.
void take_signed_logs(std::span<double> values);

}  // namespace sparseloom::training
