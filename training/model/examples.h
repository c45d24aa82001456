// Batches and graphs in the one form that a model takes.
#pragma once

#include <sparseloom/csr.h>

#include <functional>

#include "training/data/dataset.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

inline Pattern pattern_of(const SparseRows& rows, int64_t columns) {
  return {rows.offsets, rows.columns, {rows.offsets.size(0) - 1, columns}};
}

struct Examples {
  Batch batch;
  std::optional<CSR> graph;
  /// In a graph, the nodes that a loss or a metric is about. Undefined for all rows.
  at::Tensor nodes;
  int64_t whole_nodes = 0;  ///< with those that other ranks score

  /// On all ranks together.
  int64_t scored_count() const { return nodes.defined() ? whole_nodes : batch.whole_size; }
  /// Makes `nodes` this rank's share of `all`.
  void score_nodes(const at::Tensor& all, const Ranks& ranks = {}) {
    nodes = all.tensor_split(ranks.size())[ranks.rank()];
    whole_nodes = all.size(0);
  }
  /// The part of a tensor with a row for each example that is about those nodes.
  at::Tensor scored(const at::Tensor& rows) const {
    return nodes.defined() && rows.defined() ? rows.index_select(0, nodes) : rows;
  }
};

/// Gives nothing at the end.
using ExampleStream = std::function<std::optional<Examples>()>;

/// For a GPU, the batches should be in pinned memory, so that their copies overlap with its work.
ExampleStream stream_to(at::Device device, std::unique_ptr<BatchStream> batches);
ExampleStream stream_of(Examples examples);
Examples graph_examples(Graph graph, at::Device device);

/// These differ, so that no layer can mix a log's queries with its items.
inline constexpr int64_t kPlaceholderRows = 3;
inline constexpr int64_t kPlaceholderItems = 5;

/// A few rows of zeros, from which layers learn the shapes of their inputs.
Examples placeholder_examples(const Schema& schema, at::Device device);

/// The splits of a dataset on a device. A graph moves there once, and is each split's one batch.
/// A rank gets its share of each batch; of a graph it gets all, and scores its share of the nodes.
class Splits {
 public:
  Splits(const Dataset& dataset, at::Device device, Ranks ranks);

  int64_t rows(Split split) const { return dataset_.rows(split); }
  const std::vector<double>& unseen_rates() const { return dataset_.unseen_rates(); }
  int64_t rows_per_epoch() const { return dataset_.rows_per_epoch(); }
  int64_t batches_per_epoch(int64_t batch_size) const;
  ExampleStream stream(Split split, StreamOptions options) const;
  /// In order, in batches of a good size for evaluation.
  ExampleStream stream(Split split) const;
  /// The same, but with every row on every rank. Not for a graph.
  ExampleStream undivided_stream(Split split, StreamOptions options = {}) const;

 private:
  Dataset dataset_;
  at::Device device_;
  Ranks ranks_;
  std::optional<Examples> graph_;
  Batch nodes_on_host_;
  std::array<at::Tensor, 3> split_nodes_;
};

}  // namespace sparseloom::training
