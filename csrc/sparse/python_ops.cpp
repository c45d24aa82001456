#include "csrc/sparse/python_ops.h"

#include "csrc/sparse/pattern_cache.h"

namespace sparseloom::python {
namespace {

template <typename... Args>
struct OnTwoMatrices {
  template <CSR (*body)(const CSR&, const CSR&, Args...)>
  static Parts call(const CSR& a, const Tensor& crow, const Tensor& col, SymSizes shape,
                    const Tensor& values, Args... args) {
    return parts_of(body(a, CSR(Pattern::from_stored(crow, col, shape), values), args...));
  }

  template <CSR (*body)(const CSR&, const CSR&, Args...)>
  static void define(torch::Library& library, const char* name, const std::string& rest = "") {
    define_on_matrix<&call<body>>(
        library, name,
        ", Tensor b_crow, Tensor b_col, SymInt[] b_shape, Tensor b_values" + rest +
            ") -> (Tensor, Tensor, Tensor)");
  }
};

PatternParts own_pattern(const Pattern& given) {
  return parts_of(Pattern::from_symint(given.stored_crow(), given.stored_col(), given.sym_shape()));
}

Parts sorted_pattern(const Tensor& indices, SymSizes shape) {
  const auto [pattern, order] = sort_entries({"Pattern", "indices"}, indices, shape);
  return {pattern.stored_crow(), pattern.stored_col(), order};
}

bool may_repeat(const Pattern& pattern) {
  return !is_plain(pattern) || PatternCache::of(pattern) == nullptr || pattern.has_repeats();
}

Tensor indices(const Pattern& pattern) { return pattern.indices(); }

Parts from_coo(const Tensor& indices, const Tensor& values, SymSizes shape) {
  return parts_of(CSR::from_coo_symint(indices, values, shape));
}

std::tuple<Tensor, Tensor, Tensor, MaybeTensor> from_edge_index(const Tensor& edge_index,
                                                                c10::SymInt sources,
                                                                c10::SymInt targets,
                                                                const MaybeTensor& weights,
                                                                std::string_view duplicates) {
  const CSR a = CSR::from_edge_index(
      edge_index, std::pair(std::move(sources), std::move(targets)), weights,
      choice_of<Duplicates>({"from_edge_index", "duplicates"}, duplicates, {"keep", "sum"}));
  return std::tuple_cat(parts_of(a), std::tuple(if_defined(a.pattern().edge_order())));
}

Tensor edge_values(const CSR& a, const MaybeTensor& edge_order) {
  return CSR(with_order(a.pattern(), edge_order), a.values()).edge_values();
}

Tensor from_edge_values(const Pattern& pattern, const Tensor& values,
                        const MaybeTensor& edge_order) {
  check_values({"with_edge_values", "values"}, values, pattern);
  return CSR(with_order(pattern, edge_order), values).with_edge_values(values).values();
}

Parts from_dense(const Tensor& dense) { return parts_of(CSR::from_dense(dense)); }
Parts from_torch(const Tensor& sparse) { return parts_of(CSR::from_torch(sparse)); }
Parts eye(const Tensor& like, int64_t n) { return parts_of(CSR::eye(n, like.options())); }

Tensor checked_values(const CSR& a) { return a.values(); }
Parts transpose(const CSR& a) { return parts_of(a.transpose()); }
Tensor to_dense(const CSR& a) { return a.to_dense(); }
Tensor to_torch(const CSR& a, std::optional<at::Layout> layout) { return a.to_torch(layout); }

Tensor softmax_values(const CSR& a, int64_t dim, bool log) {
  return (log ? log_softmax(a, dim) : softmax(a, dim)).values();
}

Tensor mul_values(const CSR& a, const Tensor& b) { return mul(a, b).values(); }
Tensor div_values(const CSR& a, const Tensor& b) { return div(a, b).values(); }
Parts coalesced(const CSR& a) { return parts_of(sum_repeats(a)); }
Parts pruned(const CSR& a) { return parts_of(prune(a)); }

Tensor matmul_result(const CSR& a, const Tensor& x, std::string_view reduce) {
  return matmul(a, x, reduce_of("matmul", reduce));
}

Tensor matmul_from_left(const CSR& a, const Tensor& x) { return matmul(x, a); }

Tensor edge_score_values(const Pattern& pattern, const Tensor& u, const Tensor& v) {
  return edge_scores(pattern, u, v).values();
}

Tensor sampled_matmul_values(const Pattern& pattern, const Tensor& q, const Tensor& k) {
  return sampled_matmul(pattern, q, k).values();
}

template <typename Mask>
Tensor attention_result(const Mask& mask, const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale, const std::optional<Tensor>& bias,
                        double dropout_p) {
  return attention(q, k, v, mask, scale, bias, dropout_p);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_on_pattern<own_pattern>(library, "_pattern_new", ") -> (Tensor, Tensor)");
  define_on_pattern<indices>(library, "_pattern_indices", ") -> Tensor");
  define_on_pattern<may_repeat>(library, "_pattern_may_repeat", ") -> bool");
  define_composite_op(library, "_pattern_sorted",
                      "(Tensor indices, SymInt[] shape) -> (Tensor, Tensor, Tensor)",
                      sorted_pattern);

  define_composite_op(library, "_csr_from_coo",
                      "(Tensor indices, Tensor values, SymInt[] shape) -> (Tensor, Tensor, Tensor)",
                      from_coo);
  define_composite_op(
      library, "_csr_from_edge_index",
      "(Tensor edge_index, SymInt sources, SymInt targets, Tensor? weights, str duplicates) -> "
      "(Tensor, Tensor, Tensor, Tensor?)",
      from_edge_index);
  define_composite_op(library, "_csr_from_dense", "(Tensor dense) -> (Tensor, Tensor, Tensor)",
                      from_dense);
  define_composite_op(library, "_csr_from_torch", "(Tensor sparse) -> (Tensor, Tensor, Tensor)",
                      from_torch);
  define_composite_op(library, "_csr_eye", "(Tensor like, int n) -> (Tensor, Tensor, Tensor)", eye);
  define_on_matrix<checked_values>(library, "_csr_checked_values", ") -> Tensor");
  define_on_matrix<edge_values>(library, "_csr_edge_values", ", Tensor? edge_order) -> Tensor");
  define_on_pattern<from_edge_values>(library, "_pattern_from_edge_values",
                                      ", Tensor values, Tensor? edge_order) -> Tensor");
  define_on_matrix<coalesced>(library, "_csr_coalesce", ") -> (Tensor, Tensor, Tensor)");
  define_on_matrix<pruned>(library, "_csr_prune", ") -> (Tensor, Tensor, Tensor)");
  define_on_matrix<transpose>(library, "_csr_transpose", ") -> (Tensor, Tensor, Tensor)");
  define_on_matrix<to_dense>(library, "_csr_to_dense", ") -> Tensor");
  define_on_matrix<to_torch>(library, "_csr_to_torch", ", Layout? layout) -> Tensor");

  define_on_matrix<softmax_values>(library, "_csr_softmax", ", int dim, bool log) -> Tensor");
  define_on_matrix<mul_values>(library, "_csr_mul", ", Tensor b) -> Tensor");
  define_on_matrix<div_values>(library, "_csr_div", ", Tensor b) -> Tensor");
  OnTwoMatrices<>::define<matmul>(library, "_csr_matmul_csr");
  OnTwoMatrices<>::define<mul>(library, "_csr_mul_csr");
  OnTwoMatrices<const Tensor&, const Tensor&>::define<add>(library, "_csr_add",
                                                           ", Tensor alpha, Tensor beta");
  OnTwoMatrices<>::define<maximum>(library, "_csr_maximum");
  OnTwoMatrices<>::define<minimum>(library, "_csr_minimum");
  define_on_matrix<sum>(library, "_csr_sum", ", int dim) -> Tensor");
  define_on_matrix<matmul_result>(library, "_csr_matmul", ", Tensor x, str reduce) -> Tensor");
  define_on_matrix<matmul_from_left>(library, "_csr_rmatmul", ", Tensor x) -> Tensor");
  define_on_pattern<edge_score_values>(library, "_pattern_edge_scores",
                                       ", Tensor u, Tensor v) -> Tensor");
  define_on_pattern<sampled_matmul_values>(library, "_pattern_sampled_matmul",
                                           ", Tensor q, Tensor k) -> Tensor");
  const std::string attention_rest =
      ", Tensor q, Tensor k, Tensor v, float? scale, Tensor? bias, float dropout_p) -> Tensor";
  define_on_pattern<attention_result<Pattern>>(library, "_pattern_attention", attention_rest);
  define_on_matrix<attention_result<CSR>>(library, "_csr_attention", attention_rest);
}

}  // namespace sparseloom::python
