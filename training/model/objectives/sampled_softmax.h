#pragma once

#include "training/model/objectives/retrieval.h"

namespace sparseloom::training {

/// For a log. Each target is set against negatives that its batch shares, which stand for all the
/// items of the training rows, or are all of those.
class SampledSoftmax final : public Retrieval {
 public:
  SampledSoftmax(const Node& config, Encoder encoder, Model& model);

  at::Tensor loss(const Output& output, const Examples& examples) const override;
  /// The score of each query's target.
  Cells predictions(const Output& output) const override;

  Catalogue catalogue(Model& model) const override;
  Customers customers(const Output& output, const Examples& examples, Use use) const override;
  int64_t width() const override { return width_; }

 private:
  CSR target_scores(const Output& output, const at::Tensor& queries) const;

  Encoder encoder_;
  at::Device device_;
  size_t query_;
  size_t item_;
  int64_t width_;
  bool includes_seen_;
  bool reads_history_;
  bool reads_user_ = false;
};

}  // namespace sparseloom::training
