#include "training/model/examples.h"

#include <ATen/ATen.h>

namespace sparseloom::training {
namespace {

constexpr int64_t kPlaceholderRows = 3;

Batch moved_to(at::Device device, Batch batch) {
  const auto move = [&](std::initializer_list<at::Tensor*> tensors) {
    for (at::Tensor* tensor : tensors) {
      if (tensor->defined()) {
        *tensor = tensor->to(device, /*non_blocking=*/true);
      }
    }
  };
  if (!device.is_cpu()) {
    move({&batch.labels, &batch.weights});
    for (FeatureValues& values : batch.features) {
      move({&values.ids, &values.offsets, &values.weights, &values.numbers});
    }
  }
  return batch;
}

}  // namespace

ExampleStream stream_to(at::Device device, std::unique_ptr<BatchStream> batches) {
  return [device, batches = std::shared_ptr(std::move(batches))]() -> std::optional<Examples> {
    std::optional<Batch> batch = batches->next();
    if (!batch) {
      return std::nullopt;
    }
    return Examples{.batch = moved_to(device, std::move(*batch))};
  };
}

ExampleStream stream_of(Examples examples) {
  return [left = std::optional(std::move(examples))]() mutable {
    return std::exchange(left, std::nullopt);
  };
}

Examples graph_examples(Graph graph, at::Device device) {
  const CSR edges = CSR::from_edge_index(graph.edge_index, graph.nodes.size, graph.edge_weights);
  return {.batch = moved_to(device, std::move(graph.nodes)), .graph = edges.to(device)};
}

Examples placeholder_examples(const Schema& schema, at::Device device) {
  Batch batch{.size = kPlaceholderRows};
  for (const FeatureInfo& feature : schema.features) {
    FeatureValues& values = batch.features.emplace_back();
    if (feature.kind == FeatureKind::kNumbers) {
      values.numbers = at::zeros({batch.size, feature.width}, at::kFloat);
      continue;
    }
    // Two ids to a bag, so that no layer mistakes a row for each id for a row for each example.
    const bool is_bag = feature.kind == FeatureKind::kBag;
    values.ids = at::zeros({batch.size * (is_bag ? 2 : 1)}, at::kLong);
    if (is_bag) {
      values.offsets = 2 * at::arange(batch.size + 1, at::kLong);
    }
  }
  Examples examples{.batch = moved_to(device, std::move(batch))};
  if (schema.has_graph) {
    examples.graph = CSR::eye(kPlaceholderRows, at::device(device).dtype(at::kFloat));
  }
  return examples;
}

Splits::Splits(const Dataset& dataset, at::Device device) : dataset_(dataset), device_(device) {
  if (dataset.schema().has_graph) {
    Graph graph = dataset.graph();
    std::ranges::transform(graph.split_nodes, split_nodes_.begin(), [&](const at::Tensor& nodes) {
      return nodes.defined() ? nodes.to(device) : nodes;
    });
    graph_ = graph_examples(std::move(graph), device);
  }
}

int64_t Splits::batches_per_epoch(int64_t batch_size) const {
  return graph_ ? 1 : (rows(Split::kTrain) + batch_size - 1) / batch_size;
}

ExampleStream Splits::stream(Split split, StreamOptions options) const {
  if (!graph_) {
    options.pin_memory = device_.is_cuda();
    return stream_to(device_, dataset_.stream(split, options));
  }
  Examples examples = *graph_;
  examples.nodes = split_nodes_.at(static_cast<size_t>(split));
  return stream_of(std::move(examples));
}

}  // namespace sparseloom::training
