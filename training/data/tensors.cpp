#include "training/data/tensors.h"

#include <cmath>

#include "training/data/prefetcher.h"

namespace sparseloom::training {
namespace {

class PrefetchedBatches final : public BatchStream {
 public:
  PrefetchedBatches(std::function<std::optional<Batch>()> produce, bool is_ahead)
      : batches_(std::move(produce), is_ahead) {}

  std::optional<Batch> next() override { return batches_.next(); }

 private:
  Prefetcher<Batch> batches_;
};

}  // namespace

std::unique_ptr<BatchStream> prefetched(std::function<std::optional<Batch>()> produce,
                                        bool is_ahead) {
  return std::make_unique<PrefetchedBatches>(std::move(produce), is_ahead);
}

FeatureValues to_values(const Column& column, int64_t rows, const FeatureSpec& feature,
                        bool pinned) {
  if (feature.info.kind == FeatureKind::kNumbers) {
    return {.numbers = to_tensor<float>(column.numbers, pinned).view({rows, feature.info.width})};
  }
  FeatureValues values{.ids = to_tensor<int64_t>(column.ids, pinned)};
  if (feature.info.kind == FeatureKind::kBag) {
    values.offsets = to_tensor<int64_t>(column.offsets, pinned);
  }
  if (!feature.weights_column.empty() || !feature.weight_separator.empty()) {
    values.weights = to_tensor<float>(column.weights, pinned);
  }
  return values;
}

Batch to_batch(Rows rows, const DataSpec& spec, bool with_labels, bool pinned) {
  Batch batch{
      .size = rows.size, .copied = std::move(rows.copied), .groups = std::move(rows.groups)};
  if (rows.size == 0) {
    rows.features.assign(spec.features.size(), {.offsets = {0}});
  }
  for (size_t i = 0; i < spec.features.size(); ++i) {
    batch.features.push_back(to_values(rows.features[i], rows.size, spec.features[i], pinned));
  }
  if (with_labels && !spec.label.column.empty()) {
    std::ranges::replace_if(rows.labels, [](double label) { return std::isnan(label); }, 0.0);
    batch.labels = spec.label.task == Task::kMulticlass   ? to_tensor<int64_t>(rows.labels, pinned)
                   : spec.label.task == Task::kRegression ? to_tensor<double>(rows.labels, pinned)
                                                          : to_tensor<float>(rows.labels, pinned);
  }
  if (with_labels && !spec.weight_column.empty()) {
    batch.weights = to_tensor<float>(rows.weights, pinned);
  }
  return batch;
}

}  // namespace sparseloom::training
