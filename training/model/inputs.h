#pragma once

#include "training/model/examples.h"
#include "training/model/layer.h"
#include "training/model/tables.h"

namespace sparseloom::training {

/// Examples whose ids are ready to be looked up.
struct Prepared {
  Examples examples;
  Features ids;
  /// For each feature, what dropout multiplies its activations by; undefined without dropout.
  std::vector<at::Tensor> dropout_scales;
  bool is_enqueued = false;
};

/// A model's features: lookups in the tables, dropout on ids, and the penalty on activations.
class Inputs {
 public:
  Inputs(const Node& config, const Schema& schema, const ModelOptions& options);

  /// With `ahead`, the ids are grouped in the background, and batches must be used in order.
  Prepared prepare(Examples examples, bool training, bool ahead = false);
  /// A value for each feature, then the graph or the history if there is one.
  Values forward(const Prepared& prepared);
  /// The mean over the examples, once it is averaged over the ranks. Undefined if no feature has
  /// one.
  at::Tensor penalty(const Values& values, const Examples& examples) const;

  const std::vector<TablePlan>& tables() const { return tables_; }
  /// Empty for a model without tables.
  const Embedding& embedding() const { return embedding_; }

 private:
  struct Feature : FeatureInfo {
    double l2;
    double dropout;
  };

  at::Tensor drop(const Feature& feature, const FeatureValues& values, Bags& bags) const;

  int64_t ranks_;
  std::vector<Feature> features_;
  std::vector<TablePlan> tables_;
  Embedding embedding_{nullptr};
};

}  // namespace sparseloom::training
