#pragma once

#include <optional>

#include "training/config/node.h"

namespace sparseloom::training {

struct Point {
  double x;
  double y;
};
using Curve = std::vector<Point>;

/// Starts the name of what the most popular items score on a metric.
inline const std::string kBaselinePrefix = "popularity_";

/// How a model did on some rows.
struct Evaluation {
  /// A metric that the rows do not define has no value.
  std::vector<std::pair<std::string, std::optional<double>>> metrics;
  Curve roc;
  Curve calibration;

  std::optional<double> metric(const std::string& name) const;
  /// As in {"auc": 0.8, ...}.
  Json json() const;
  /// As in "auc 0.8000  log_loss 0.5000", with each baseline beside its metric if it is wanted.
  std::string summary(bool with_baselines = true) const;
};

bool lower_is_better(const std::string& metric);

}  // namespace sparseloom::training
