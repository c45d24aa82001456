// Training the row that stands for unseen ids.
#pragma once

#include <algorithm>
#include <span>

#include "training/data/batch.h"
#include "training/data/spec.h"

namespace sparseloom::training {

/// Passes some of the training rows' ids off as unseen, so that the model learns what to expect of
/// a new one. The choice depends on a row's place in its batch, and so not on the number of ranks.
class IdHider {
 public:
  /// `rates` has one for each feature.
  IdHider(const Schema& schema, std::vector<double> rates);

  const std::vector<double>& rates() const { return rates_; }
  bool hides_any() const { return std::ranges::count(rates_, 0.0) < std::ssize(rates_); }
  /// `places` gives each row's in the whole batch. The ids are changed in place.
  void hide(Batch& batch, std::span<const int32_t> places, uint64_t seed,
            Side side = Side::kRow) const;

 private:
  std::vector<double> rates_;
  std::vector<int64_t> padding_rows_;
  std::vector<FeatureInfo> features_;
};

/// For each feature, its table's `unseen_rate`; by default, enough to learn from in so many rows.
std::vector<double> read_unseen_rates(const Node& config, const DataSpec& spec,
                                      int64_t training_rows);

}  // namespace sparseloom::training
