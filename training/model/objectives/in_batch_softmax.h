#pragma once

#include "training/model/objectives/retrieval.h"

namespace sparseloom::training {

/// Two towers, whose outputs are the inputs of a final `dot`: the query's, then the item's. Each
/// row's item is set against the other items of its rank's batch in training, and against every
/// item of the training rows afterwards. If the data has a label, only its positive rows count.
class InBatchSoftmax final : public Retrieval {
 public:
  InBatchSoftmax(const Node& config, const Schema& schema, Model& model);

  at::Tensor loss(const Output& output, const Examples& examples) const override;
  /// Counts the items, and gives each the vector of its first training row.
  void refresh(Model& model, const Splits& splits) override;
  Cells predictions(const Output& output) const override;

  Catalogue catalogue(Model& model) const override;
  Customers customers(const Output& output, const Examples& examples, Use use) const override;
  int64_t width() const override { return item_vectors_.size(1); }
  std::optional<size_t> item_feature() const override { return item_feature_; }
  /// Those that only the item's tower reads.
  std::vector<std::string> optional_features() const override { return item_features_; }

 private:
  /// The rows in which each feature of the query is an unseen id, or a bag of only those.
  std::vector<bool> find_strangers(const Batch& batch) const;

  size_t item_feature_;
  bool has_unseen_row_;
  std::array<size_t, 2> towers_;
  std::vector<size_t> excluded_features_;
  std::vector<size_t> owned_features_;  // those, and the query's other bags of items
  std::vector<size_t> query_features_;  // none if a stranger could not be told
  std::vector<std::string> item_features_;
  at::Tensor item_vectors_;
  at::Tensor item_counts_;
  at::Tensor item_positives_;  // the same tensor if every row counts
};

}  // namespace sparseloom::training
