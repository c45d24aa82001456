// The parts of graph layers that are more than one op. A row is a target, and a column a source.
#pragma once

#include <sparseloom/csr.h>
#include <sparseloom/detail/macros.h>

namespace SPARSELOOM_API sparseloom {

/// A pattern with one loop at each node, in place of the loops that it had.
struct Looped {
  Pattern pattern;
  /// Where each entry was. For a loop that is its node's last one, or else the number of entries.
  at::Tensor origins;
  at::Tensor loops;  ///< where each node's loop is
};

/// Computed once for each pattern. A bipartite one gets the loops of its shorter side.
Looped with_self_loops(const Pattern& pattern);
/// A loop that was missing has the value `fill`.
CSR with_self_loops(const CSR& a, const at::Scalar& fill);

/// `D^-1/2 A D^-1/2`, for the row sums `D`. A node whose sum is not positive gets zeros.
CSR normalize_by_degrees(const CSR& a);

/// GAT's weights: the softmax of `leaky_relu(target_scores[i] + source_scores[j] + bias[entry])`.
CSR graph_attention_weights(const Pattern& pattern, const at::Tensor& target_scores,
                            const at::Tensor& source_scores, double negative_slope,
                            const std::optional<at::Tensor>& bias = std::nullopt);

}  // namespace SPARSELOOM_API sparseloom
