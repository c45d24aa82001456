#include "training/data/statistics.h"

#include <algorithm>
#include <array>
#include <set>

namespace sparseloom::training {

void Quantiles::add(double value) {
  if (++count_ <= kSampleSize) {
    sample_.push_back(value);
  } else if (const uint64_t slot = random_.below(count_); slot < kSampleSize) {
    sample_[slot] = value;
  }
}

std::vector<double> Quantiles::boundaries(int64_t buckets) const {
  if (sample_.empty()) {
    return {};
  }
  std::vector<double> sorted = sample_;
  std::ranges::sort(sorted);
  const double least = sorted.front();

  auto mode = sorted.begin();
  auto mode_end = mode;
  for (auto run = sorted.begin(); run != sorted.end();) {
    const auto run_end = std::upper_bound(run, sorted.end(), *run);
    if (run_end - run > mode_end - mode) {
      mode = run;
      mode_end = run_end;
    }
    run = run_end;
  }
  std::set<double> starts;
  if (mode_end - mode > 1) {
    starts = {*mode, mode_end == sorted.end() ? *mode : *mode_end};
    sorted.erase(mode, mode_end);
  }
  for (int64_t bucket = 1; bucket < buckets && !sorted.empty(); ++bucket) {
    starts.insert(sorted[bucket * sorted.size() / buckets]);
  }
  starts.erase(least);
  return {starts.begin(), starts.end()};
}

void take_signed_logs(std::span<double> values) {
  // Most such numbers are small counts.
  static const auto of_count = [] {
    std::array<double, 1024> logs{};
    for (size_t count = 0; count < logs.size(); ++count) {
      logs[count] = std::log1p(static_cast<double>(count));
    }
    return logs;
  }();
  for (double& value : values) {
    const double size = std::abs(zero_if_nan(value));
    const auto count = static_cast<int>(std::min<double>(size, of_count.size() - 1));
    const double log = size == count ? of_count[count] : std::log1p(size);
    // NOLINTNEXTLINE(misc-redundant-expression): the last term keeps NaN
    value = std::copysign(log, value) + (value - value);
  }
}

}  // namespace sparseloom::training
