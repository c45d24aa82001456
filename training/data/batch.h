// Examples as CPU tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace sparseloom::training {

/// What does not apply to the feature's kind is undefined.
struct FeatureValues {
  at::Tensor ids;      ///< int64 table rows: [size], or [offsets[size]] for a bag
  at::Tensor offsets;  ///< int64 [size + 1], for a bag
  at::Tensor weights;  ///< float32, like ids, for a weighted bag
  at::Tensor numbers;  ///< float32 [size, width]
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
};

/// Batches are prepared on a background thread, which stops when the stream is destroyed.
class BatchStream {
 public:
  virtual ~BatchStream() = default;
  /// Nothing at the end. Throws UserError at a mistake in the data.
  virtual std::optional<Batch> next() = 0;
};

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
