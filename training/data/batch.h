// Examples as CPU tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "training/data/item_lists.h"

namespace sparseloom::training {

/// What does not apply to the feature's kind is undefined.
struct FeatureValues {
  at::Tensor ids;      ///< int64 table rows: [size], or [offsets[size]] for a bag
  at::Tensor offsets;  ///< int64 [size + 1], for a bag
  at::Tensor weights;  ///< float32, like ids, for a weighted bag
  at::Tensor numbers;  ///< float32 [size, width]
};

/// The int64 indices of a CSR matrix.
struct SparseRows {
  at::Tensor offsets;
  at::Tensor columns;
};

/// A batch of a log. A query is a user with a history, and has a row in each feature of users. Each
/// item that the batch needs has one row in each feature of items, which is its slot.
struct LogBatch {
  int64_t queries = 0;
  int64_t slots = 0;
  SparseRows history;         ///< queries by slots
  at::Tensor history_shares;  ///< of those entries; a query's add up to 1
  SparseRows targets;         ///< queries by slots

  // If the log is ordered, the queries of one user share a sequence of tokens.
  at::Tensor tokens;     ///< the slot of each
  SparseRows earlier;    ///< tokens by the tokens up to each in its sequence
  at::Tensor distances;  ///< of those entries
  SparseRows latest;     ///< queries by tokens: the one at which a history ends, if it has any

  // In training, the first slots are every query's negatives.
  at::Tensor corrections;  ///< the log of the number of items that each stands for
  at::Tensor masked;       ///< the places in `[queries, negatives]` that are no negatives
};

/// Whom lists are made for, with one entry for each query.
struct Audience {
  ItemLists owned;
  ItemLists wanted;  ///< the held-out items
  std::vector<bool> has_history;
  std::vector<bool> is_known;  ///< whether the user's own features say anything
};

struct Batch {
  int64_t size = 0;
  int64_t whole_size = size;            ///< with the rows that other ranks hold
  std::vector<FeatureValues> features;  ///< in the order of Schema::features
  /// [size]: int64 classes for kMulticlass, float64 for kRegression, else float32. Undefined when
  /// labels are not read.
  at::Tensor labels;
  at::Tensor weights;  ///< float32 [size]; undefined without `data.weight` or without labels
  std::vector<std::vector<std::string>> copied;  ///< [column][row], for ReadOptions::copy_columns
  std::vector<uint64_t> groups;                  ///< of `data.group`, with the labels; 0 for none
  /// In training on a log, the size is the number of targets.
  std::optional<LogBatch> log;
  Audience audience;
};

/// Batches are prepared on a background thread, which stops when the stream is destroyed.
class BatchStream {
 public:
  virtual ~BatchStream() = default;
  /// Nothing at the end. Throws UserError at a mistake in the data.
  virtual std::optional<Batch> next() = 0;
};

/// Gives what `produce` returns, until that is nothing.
std::unique_ptr<BatchStream> prefetched(std::function<std::optional<Batch>()> produce,
                                        bool is_ahead = true);

/// A whole graph, whose nodes are the rows of a file, in order.
struct Graph {
  Batch nodes;              ///< a node without a label has 0 there
  at::Tensor edge_index;    ///< int64 [2, edges]: sources, then targets; unsorted, may repeat
  at::Tensor edge_weights;  ///< float32 [edges]; ones when the file has none
  /// int64 positions of the labelled nodes, indexed by Split. From Encoder::read_graph, those that
  /// were asked for are under kTest.
  std::array<at::Tensor, 3> split_nodes;
};

}  // namespace sparseloom::training
