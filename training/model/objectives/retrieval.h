#pragma once

#include "training/model/objectives/objective.h"
#include "training/model/objectives/ranker.h"

namespace sparseloom::training {

/// Whom lists are made for, with one entry for each query of a batch.
struct Customers {
  at::Tensor vectors;
  ItemLists left_out;  ///< sorted
  ItemLists wanted;    ///< sorted, and empty for a query that is not scored
  std::vector<bool> is_stranger;
};

/// A model that gives vectors to queries and to items, and is judged by its lists of items.
class Retrieval : public Objective {
 public:
  enum class Use { kScoring, kServing };

  Retrieval(const Node& loss, Ranks ranks);

  bool scores_rows_alone() const final { return false; }
  std::vector<std::string> metric_names() const final;
  Evaluation evaluate(Model& model, const ExampleStream& stream) const final;

  /// Collective.
  virtual Catalogue catalogue(Model& model) const = 0;
  virtual Customers customers(const Output& output, const Examples& examples, Use use) const = 0;
  /// Of the vectors.
  virtual int64_t width() const = 0;
  /// The feature whose table's rows are the items. A log numbers them itself.
  virtual std::optional<size_t> item_feature() const { return std::nullopt; }
  /// Those whose columns a file of queries may lack.
  virtual std::vector<std::string> optional_features() const { return {}; }

  int64_t k() const { return k_; }

 protected:
  double temperature() const { return temperature_; }
  /// The rows of one of the model's parts, as float32 vectors.
  static at::Tensor tower(const Output& output, size_t part) {
    return output.values[part].dense.flatten(1).to(at::kFloat);
  }

 private:
  double temperature_;
  int64_t k_;
};

}  // namespace sparseloom::training
