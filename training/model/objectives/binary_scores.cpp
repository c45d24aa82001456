#include "training/model/objectives/binary_scores.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace sparseloom::training {
namespace {

constexpr double kRocResolution = 0.005;
constexpr size_t kCalibrationGroups = 10;

}  // namespace

BinaryScores::Summary BinaryScores::summarise() {
  std::ranges::sort(positive_, std::greater());
  std::ranges::sort(negative_, std::greater());
  const size_t rows = positive_.size() + negative_.size();
  const bool has_both = !positive_.empty() && !negative_.empty();

  Summary summary{.roc = has_both ? Curve{{0, 0}} : Curve{}};
  double pairs_in_order = 0;
  struct {
    double rows, positives, probability;
  } group{};

  // Each turn lowers the threshold past one distinct score.
  for (size_t p = 0, n = 0; p + n < rows;) {
    const float score = std::max(p < positive_.size() ? positive_[p] : -INFINITY,
                                 n < negative_.size() ? negative_[n] : -INFINITY);
    const size_t p_before = p;
    const size_t n_before = n;
    while (p < positive_.size() && positive_[p] == score) {
      ++p;
    }
    while (n < negative_.size() && negative_[n] == score) {
      ++n;
    }
    const bool is_last = p + n == rows;
    pairs_in_order += 0.5 * (p + p_before) * (n - n_before);

    if (has_both) {
      const Point rates{1.0 * n / negative_.size(), 1.0 * p / positive_.size()};
      const Point& last = summary.roc.back();
      if (is_last || rates.x - last.x + rates.y - last.y >= kRocResolution) {
        summary.roc.push_back(rates);
      }
    }

    const double tied = p - p_before + n - n_before;
    group.rows += tied;
    group.positives += p - p_before;
    group.probability += tied / (1 + std::exp(-score));
    if (is_last || group.rows * kCalibrationGroups >= rows) {
      summary.calibration.push_back({group.probability / group.rows, group.positives / group.rows});
      group = {};
    }
  }
  if (has_both) {
    summary.auc = pairs_in_order / positive_.size() / negative_.size();
  }
  return summary;
}

}  // namespace sparseloom::training
