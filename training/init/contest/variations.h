// Changes to the config that `init` gives to a table, which is one small network.
#pragma once

#include "training/init/init.h"

namespace sparseloom::training {

struct Variation {
  bool has_ids = false;  ///< whole numbers are ids as well as quantities
  bool has_network = true;
  bool has_wide_part = false;  ///< a weight for each id, as in logistic regression
  bool has_pairs = false;      ///< the inner products of the features' vectors, as in DeepFM
  int regularisation = 0;      ///< 1 is stronger, and -1 weaker

  /// Whether it means anything for this config.
  bool applies_to(const InitialConfig& initial) const;
  Json applied_to(const InitialConfig& initial) const;
  std::string description() const;
};

}  // namespace sparseloom::training
