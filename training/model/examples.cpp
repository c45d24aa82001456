#include "training/model/examples.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

namespace sparseloom::training {
namespace {

/// Each query has one item of its own, as its history and as its target.
LogBatch placeholder_log() {
  const SparseRows diagonal{at::arange(kPlaceholderRows + 1, at::kLong),
                            at::arange(kPlaceholderRows, at::kLong)};
  return {.queries = kPlaceholderRows,
          .slots = kPlaceholderItems,
          .history = diagonal,
          .history_shares = at::ones({kPlaceholderRows}, at::kFloat),
          .targets = diagonal,
          .tokens = diagonal.columns,
          .earlier = diagonal,
          .distances = at::zeros({kPlaceholderRows}, at::kLong),
          .latest = diagonal};
}

void for_each_tensor(Batch& batch, c10::function_ref<void(at::Tensor&)> visit) {
  const auto visit_defined = [&](std::initializer_list<at::Tensor*> tensors) {
    for (at::Tensor* tensor : tensors) {
      if (tensor->defined()) {
        visit(*tensor);
      }
    }
  };
  visit_defined({&batch.labels, &batch.weights});
  for (FeatureValues& values : batch.features) {
    visit_defined({&values.ids, &values.offsets, &values.weights, &values.numbers});
  }
  if (batch.log) {
    LogBatch& log = *batch.log;
    visit_defined(
        {&log.history_shares, &log.tokens, &log.distances, &log.corrections, &log.masked});
    for (SparseRows* matrix : {&log.history, &log.targets, &log.earlier, &log.latest}) {
      visit_defined({&matrix->offsets, &matrix->columns});
    }
  }
}

Batch moved_to(at::Device device, Batch batch) {
  for_each_tensor(batch,
                  [&](at::Tensor& tensor) { tensor = tensor.to(device, /*non_blocking=*/true); });
  return batch;
}

/// Copies each batch on a stream of its own, while the device works on the batch before.
class CopiedAhead final : public BatchStream {
 public:
  CopiedAhead(at::Device device, std::unique_ptr<BatchStream> pinned)
      : backend_(device.type()),
        copy_stream_(backend_.getStreamFromGlobalPool(device)),
        copied_(device.type()),
        pinned_(std::move(pinned)) {
    start_copy();
  }

  std::optional<Batch> next() override {
    std::optional<Batch> batch = std::exchange(ahead_, std::nullopt);
    if (batch) {
      const c10::Stream compute_stream = backend_.getStream(copy_stream_.device());
      copied_.block(compute_stream);
      // Otherwise a later copy could be given this memory while kernels still read it.
      for_each_tensor(*batch, [&](const at::Tensor& tensor) {
        backend_.recordDataPtrOnStream(tensor.storage().data_ptr(), compute_stream);
      });
      start_copy();
    }
    return batch;
  }

 private:
  void start_copy() {
    if (std::optional<Batch> batch = pinned_->next()) {
      const c10::StreamGuard guard(copy_stream_);
      ahead_ = moved_to(copy_stream_.device(), std::move(*batch));
      copied_.record(copy_stream_);
    }
  }

  c10::impl::VirtualGuardImpl backend_;
  c10::Stream copy_stream_;
  c10::Event copied_;
  std::unique_ptr<BatchStream> pinned_;
  std::optional<Batch> ahead_;
};

}  // namespace

ExampleStream stream_to(at::Device device, std::unique_ptr<BatchStream> batches) {
  if (!device.is_cpu()) {
    batches = std::make_unique<CopiedAhead>(device, std::move(batches));
  }
  return [batches = std::shared_ptr(std::move(batches))]() -> std::optional<Examples> {
    std::optional<Batch> batch = batches->next();
    if (!batch) {
      return std::nullopt;
    }
    return Examples{.batch = std::move(*batch)};
  };
}

ExampleStream stream_of(Examples examples) {
  return [left = std::optional(std::move(examples))]() mutable {
    return std::exchange(left, std::nullopt);
  };
}

Examples graph_examples(Graph graph, at::Device device) {
  const CSR edges =
      CSR::from_edge_index(graph.edge_index, graph.nodes.size, graph.edge_weights, Duplicates::Sum);
  return {.batch = moved_to(device, std::move(graph.nodes)), .graph = edges.to(device)};
}

Examples placeholder_examples(const Schema& schema, at::Device device) {
  Batch batch{.size = kPlaceholderRows};
  for (const FeatureInfo& feature : schema.features) {
    FeatureValues& values = batch.features.emplace_back();
    const int64_t rows = feature.side == Side::kItem ? kPlaceholderItems : kPlaceholderRows;
    if (feature.kind == FeatureKind::kNumbers) {
      values.numbers = at::zeros({rows, feature.width}, at::kFloat);
      continue;
    }
    // Two ids to a bag, so that no layer mistakes a row for each id for a row for each example.
    const bool is_bag = feature.kind == FeatureKind::kBag;
    values.ids = at::zeros({rows * (is_bag ? 2 : 1)}, at::kLong);
    if (is_bag) {
      values.offsets = 2 * at::arange(rows + 1, at::kLong);
    }
  }
  if (schema.has_log) {
    batch.log = placeholder_log();
  }
  Examples examples{.batch = moved_to(device, std::move(batch))};
  if (schema.has_graph) {
    examples.graph = CSR::eye(kPlaceholderRows, at::device(device).dtype(at::kFloat));
  }
  return examples;
}

Splits::Splits(const Dataset& dataset, at::Device device, Ranks ranks)
    : dataset_(dataset), device_(device), ranks_(std::move(ranks)) {
  if (dataset.schema().has_graph) {
    Graph graph = dataset.graph();
    std::ranges::transform(graph.split_nodes, split_nodes_.begin(), [&](const at::Tensor& nodes) {
      return nodes.defined() ? nodes.to(device) : nodes;
    });
    nodes_on_host_ = graph.nodes;
    graph_ = graph_examples(std::move(graph), device);
  }
}

int64_t Splits::batches_per_epoch(int64_t batch_size) const {
  return graph_ ? 1 : dataset_.batches_per_epoch(batch_size);
}

ExampleStream Splits::stream(Split split, StreamOptions options) const {
  if (!graph_) {
    options.pin_memory = device_.is_cuda();
    options.rank = ranks_.rank();
    options.world_size = ranks_.size();
    return stream_to(device_, dataset_.stream(split, options));
  }
  Examples examples = *graph_;
  if (std::optional<Batch> nodes = dataset_.with_hidden_ids(nodes_on_host_, options)) {
    for (size_t i = 0; i < nodes->features.size(); ++i) {
      if (const at::Tensor& ids = nodes->features[i].ids; ids.defined()) {
        examples.batch.features[i].ids = ids.to(device_);
      }
    }
  }
  examples.score_nodes(split_nodes_.at(static_cast<size_t>(split)), ranks_);
  return stream_of(std::move(examples));
}

ExampleStream Splits::stream(Split split) const {
  return stream(split, {.batch_size = StreamOptions{}.batch_size * ranks_.size()});
}

ExampleStream Splits::undivided_stream(Split split, StreamOptions options) const {
  options.pin_memory = device_.is_cuda();
  return stream_to(device_, dataset_.stream(split, options));
}

}  // namespace sparseloom::training
