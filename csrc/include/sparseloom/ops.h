// The differentiable sparse ops. Dense operands are `[B?, rows, heads?, dim]`, with `B` exactly
// when the matrix is batched. Values without heads broadcast against operands with heads.
#pragma once

#include <sparseloom/csr.h>
#include <sparseloom/detail/macros.h>

namespace SPARSELOOM_API sparseloom {

/// Over the stored entries of each row, or of each column for `dim = -2`.
CSR softmax(const CSR& a, int64_t dim = -1);
CSR log_softmax(const CSR& a, int64_t dim = -1);

/// Softmax along `dim` within groups, given as each element's group or as sorted groups' offsets.
at::Tensor segment_softmax(const at::Tensor& src, const std::optional<at::Tensor>& index,
                           const std::optional<at::Tensor>& ptr = std::nullopt,
                           std::optional<c10::SymInt> num_nodes = std::nullopt, int64_t dim = 0);

/// `b` broadcasts to `a.shape()`, then over heads. The result has the pattern of `a`.
CSR mul(const CSR& a, const at::Tensor& b);
CSR mul(const CSR& a, const at::Scalar& b);
/// The result has the entries that both have.
CSR mul(const CSR& a, const CSR& b);

/// Divides the stored values by what `mul` would multiply them by.
CSR div(const CSR& a, const at::Tensor& b);

/// Without the entries whose values are all zero.
CSR prune(const CSR& a);

/// `alpha * a + beta * b` on the union of the patterns.
CSR add(const CSR& a, const CSR& b, const at::Tensor& alpha, const at::Tensor& beta);
CSR add(const CSR& a, const CSR& b, const at::Scalar& alpha = 1, const at::Scalar& beta = 1);

/// On the union of the patterns; a missing entry counts as 0.
CSR maximum(const CSR& a, const CSR& b);
CSR minimum(const CSR& a, const CSR& b);

/// The dense sum over one dimension of `a.shape()`.
at::Tensor sum(const CSR& a, int64_t dim);

/// How the terms of a row become one. An empty row gives 0, and a mean divides by their number.
enum class Reduce { Sum, Mean, Max, Min };

at::Tensor matmul(const CSR& a, const at::Tensor& x);
at::Tensor matmul(const CSR& a, const at::Tensor& x, Reduce reduce);
/// `x` is `[..., M]`, or `[B, rows, M]` for a batch. `a` has no heads.
at::Tensor matmul(const at::Tensor& x, const CSR& a);
CSR matmul(const CSR& a, const CSR& b);

/// `leaky_relu(sources[j] + targets[i] + projection @ edges[e])` at each entry e = (i, j). These
/// are never stored. All but `sources` may be undefined.
struct Messages {
  at::Tensor sources;  ///< `[B?, N, heads?, dim]`
  at::Tensor targets;  ///< `[B?, M, heads?, dim]`
  /// `[nnz, edge_dim]`, or without a projection `[nnz, heads?, dim]`, in the order of `edge_index`.
  at::Tensor edges;
  at::Tensor projection;  ///< `[heads?, dim, edge_dim]`
  double negative_slope = 1;
  bool are_edges_sorted = false;  ///< as the entries are, so that no order of edges is needed
};

/// Reduces each row's messages, times the values of `a`.
at::Tensor aggregate(const CSR& a, const Messages& messages, Reduce reduce = Reduce::Sum);
at::Tensor aggregate(const Pattern& pattern, const Messages& messages, Reduce reduce = Reduce::Sum);

/// `y[i] . message` at each entry (i, j). A `y` of `[heads?, dim]` serves all rows.
CSR message_scores(const Pattern& pattern, const at::Tensor& y, const Messages& messages);

/// `u[i] + v[j]` at each entry (i, j), for `u` and `v` of shape `[B?, rows, *heads]`.
CSR edge_scores(const Pattern& pattern, const at::Tensor& u, const at::Tensor& v);

/// `q[i] . k[j]` at each entry (i, j).
CSR sampled_matmul(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k);

/// `matmul(dropout(softmax(scale * sampled_matmul(pattern, q, k) + bias)), v)` in one pass.
/// `bias` is `[nnz, heads?]`, and `scale` defaults to `dim ** -0.5`.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const Pattern& pattern, std::optional<double> scale = std::nullopt,
                     const std::optional<at::Tensor>& bias = std::nullopt, double dropout_p = 0);

// A matrix serves wherever only its pattern is used.
inline CSR edge_scores(const CSR& a, const at::Tensor& u, const at::Tensor& v) {
  return edge_scores(a.pattern(), u, v);
}
inline CSR sampled_matmul(const CSR& a, const at::Tensor& q, const at::Tensor& k) {
  return sampled_matmul(a.pattern(), q, k);
}
/// Refuses a value that masks its entry: 0, or -100 and below.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const CSR& a,
                     std::optional<double> scale = std::nullopt,
                     const std::optional<at::Tensor>& bias = std::nullopt, double dropout_p = 0);

inline CSR operator+(const CSR& a, const CSR& b) { return add(a, b); }
inline CSR operator-(const CSR& a, const CSR& b) { return add(a, b, 1, -1); }
inline CSR operator-(const CSR& a) { return mul(a, -1); }
inline CSR operator/(const CSR& a, const at::Tensor& b) { return div(a, b); }
inline CSR operator*(const CSR& a, const CSR& b) { return mul(a, b); }
inline CSR operator*(const CSR& a, const at::Tensor& b) { return mul(a, b); }
inline CSR operator*(const CSR& a, const at::Scalar& b) { return mul(a, b); }

}  // namespace SPARSELOOM_API sparseloom
