#pragma once

#include <sparseloom/detail/macros.h>
#include <sparseloom/pattern.h>

#include <optional>

namespace SPARSELOOM_API sparseloom {

/// What becomes of edges that join the same source and target.
enum class Duplicates { Keep, Sum };

/// A pattern and its values, which are `[nnz]` or `[nnz, *heads]`.
class CSR {
 public:
  CSR(Pattern pattern, at::Tensor values);
  CSR(const at::Tensor& crow, const at::Tensor& col, at::Tensor values, at::IntArrayRef shape);

  /// `indices` is `[rank, nnz]`, in any order. Duplicates are summed.
  static CSR from_coo(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef shape);
  static CSR from_coo_symint(const at::Tensor& indices, const at::Tensor& values,
                             c10::SymIntArrayRef shape);
  /// `edge_index` is `[2, edges]`, sources first. A row is a target and a column is a source.
  static CSR from_edge_index(const at::Tensor& edge_index, const c10::SymInt& num_nodes,
                             const std::optional<at::Tensor>& weights = std::nullopt,
                             Duplicates duplicates = Duplicates::Keep);
  /// The same for a bipartite graph.
  static CSR from_edge_index(const at::Tensor& edge_index,
                             const std::pair<c10::SymInt, c10::SymInt>& sources_and_targets,
                             const std::optional<at::Tensor>& weights = std::nullopt,
                             Duplicates duplicates = Duplicates::Keep);
  /// The nonzero elements of an (M, N) or (B, M, N) tensor.
  static CSR from_dense(const at::Tensor& dense);
  /// From a torch.sparse tensor; its dense dimensions become heads.
  static CSR from_torch(const at::Tensor& sparse);
  static CSR eye(int64_t n, const at::TensorOptions& options = {});

  const Pattern& pattern() const { return pattern_; }
  const at::Tensor& values() const { return values_; }
  at::Tensor crow() const { return pattern_.crow(); }
  at::Tensor col() const { return pattern_.col(); }
  at::Tensor indices() const { return pattern_.indices(); }
  at::IntArrayRef shape() const { return pattern_.shape(); }
  int64_t nnz() const { return pattern_.nnz(); }

  CSR with_values(at::Tensor values) const { return {pattern_, std::move(values)}; }
  /// The values in the order of `edge_index`, for a matrix that kept its edges.
  at::Tensor edge_values() const;
  CSR with_edge_values(const at::Tensor& values) const;
  /// With one entry for each place, which is the sum of those that it had.
  CSR coalesce() const;
  /// Swaps the last two dimensions.
  CSR transpose() const;
  CSR to(at::Device device) const { return {pattern_.to(device), values_.to(device)}; }
  CSR to(at::ScalarType dtype) const { return with_values(values_.to(dtype)); }

  /// `[*shape, *heads]`. The conversions sum repeated entries.
  at::Tensor to_dense() const;
  /// `layout` is kSparse or kSparseCsr; by default CSR for one matrix and COO for a batch.
  at::Tensor to_torch(std::optional<at::Layout> layout = std::nullopt) const;

 private:
  Pattern pattern_;
  at::Tensor values_;
};

}  // namespace SPARSELOOM_API sparseloom
