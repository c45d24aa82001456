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

/// `alpha * a + beta * b` on the union of the patterns.
CSR add(const CSR& a, const CSR& b, const at::Tensor& alpha, const at::Tensor& beta);
CSR add(const CSR& a, const CSR& b, const at::Scalar& alpha = 1, const at::Scalar& beta = 1);

/// On the union of the patterns; a missing entry counts as 0.
CSR maximum(const CSR& a, const CSR& b);
CSR minimum(const CSR& a, const CSR& b);

/// The dense sum over one dimension of `a.shape()`.
at::Tensor sum(const CSR& a, int64_t dim);

at::Tensor matmul(const CSR& a, const at::Tensor& x);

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
inline CSR operator*(const CSR& a, const CSR& b) { return mul(a, b); }
inline CSR operator*(const CSR& a, const at::Tensor& b) { return mul(a, b); }
inline CSR operator*(const CSR& a, const at::Scalar& b) { return mul(a, b); }

}  // namespace SPARSELOOM_API sparseloom
