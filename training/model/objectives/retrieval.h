#pragma once

#include "training/model/objectives/objective.h"

namespace sparseloom::training {

/// Two towers, whose outputs are the inputs of a final `dot`: the query's, then the item's. Each
/// row's item is set against the other items of its rank's batch in training, and against every
/// item of the training rows afterwards. If the data has a label, only its positive rows count.
class Retrieval : public Objective {
 public:
  /// The best items of each query, `[queries, k]`. A place without an item scores minus infinity.
  struct Ranking {
    at::Tensor scores;
    at::Tensor items;
  };

  Retrieval(const Node& config, const Schema& schema, Model& model);

  at::Tensor loss(const Output& output, const Examples& examples) const override;
  bool scores_rows_alone() const override { return false; }
  /// Counts the items, and gives each the vector of its first training row.
  void refresh(Model& model, const Splits& splits) override;
  std::vector<std::string> metric_names() const override;
  Evaluation evaluate(Model& model, const ExampleStream& stream) const override;
  Cells predictions(const Output& output) const override;

  Ranking recommend(const Output& output, const Examples& examples, int64_t k) const;
  int64_t item_table() const { return item_table_; }
  int64_t k() const { return k_; }
  /// Those that only the item's tower reads.
  const std::vector<std::string>& item_features() const { return item_features_; }

 private:
  /// `score(first, last)` gives those queries' scores for all items.
  Ranking rank(const Examples& examples, int64_t k,
               c10::function_ref<at::Tensor(int64_t, int64_t)> score) const;

  size_t item_feature_;
  int64_t item_table_;
  bool has_unseen_row_;
  std::optional<size_t> excluded_feature_;
  std::vector<std::string> item_features_;
  double temperature_;
  int64_t k_;
  at::Tensor item_vectors_;
  at::Tensor item_counts_;
  at::Tensor item_positives_;  // the same tensor if every row counts
};

}  // namespace sparseloom::training
