#include <sparseloom/graph.h>

#include "csrc/sparse/python_ops.h"

namespace sparseloom::python {
namespace {

Messages messages_of(const Tensor& x, const MaybeTensor& targets, const MaybeTensor& edges,
                     const MaybeTensor& projection, double negative_slope, bool are_edges_sorted) {
  return {x,
          targets.value_or(Tensor()),
          edges.value_or(Tensor()),
          projection.value_or(Tensor()),
          negative_slope,
          are_edges_sorted};
}

Tensor aggregate_result(const Pattern& given, const MaybeTensor& edge_order,
                        const MaybeTensor& values, std::string_view reduce, const Tensor& x,
                        const MaybeTensor& targets, const MaybeTensor& edges,
                        const MaybeTensor& projection, double negative_slope,
                        bool are_edges_sorted) {
  const Pattern pattern = with_order(given, edge_order);
  const Messages messages =
      messages_of(x, targets, edges, projection, negative_slope, are_edges_sorted);
  return values ? aggregate(CSR(pattern, *values), messages, reduce_of("aggregate", reduce))
                : aggregate(pattern, messages, reduce_of("aggregate", reduce));
}

Tensor message_score_values(const Pattern& given, const MaybeTensor& edge_order, const Tensor& y,
                            const Tensor& x, const MaybeTensor& targets, const MaybeTensor& edges,
                            const MaybeTensor& projection, double negative_slope,
                            bool are_edges_sorted) {
  return message_scores(
             with_order(given, edge_order), y,
             messages_of(x, targets, edges, projection, negative_slope, are_edges_sorted))
      .values();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> looped_pattern(const Pattern& pattern) {
  const Looped looped = with_self_loops(pattern);
  return std::tuple_cat(parts_of(looped.pattern), std::tuple(looped.origins, looped.loops));
}

Parts looped_matrix(const CSR& a, double fill) { return parts_of(with_self_loops(a, fill)); }
Tensor normalized_values(const CSR& a) { return normalize_by_degrees(a).values(); }

Tensor graph_attention_values(const Pattern& pattern, const Tensor& target_scores,
                              const Tensor& source_scores, double negative_slope,
                              const MaybeTensor& bias) {
  return graph_attention_weights(pattern, target_scores, source_scores, negative_slope, bias)
      .values();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  const std::string messages_rest =
      ", Tensor x, Tensor? targets, Tensor? edges, Tensor? projection, float negative_slope, "
      "bool are_edges_sorted) -> "
      "Tensor";
  define_on_pattern<aggregate_result>(
      library, "_pattern_aggregate",
      ", Tensor? edge_order, Tensor? values, str reduce" + messages_rest);
  define_on_pattern<message_score_values>(library, "_pattern_message_scores",
                                          ", Tensor? edge_order, Tensor y" + messages_rest);
  define_on_pattern<looped_pattern>(library, "_pattern_with_self_loops",
                                    ") -> (Tensor, Tensor, Tensor, Tensor)");
  define_on_matrix<looped_matrix>(library, "_csr_with_self_loops",
                                  ", float fill) -> (Tensor, Tensor, Tensor)");
  define_on_matrix<normalized_values>(library, "_csr_normalize_by_degrees", ") -> Tensor");
  define_on_pattern<graph_attention_values>(library, "_pattern_graph_attention_weights",
                                            ", Tensor target_scores, Tensor source_scores, float "
                                            "negative_slope, Tensor? bias) -> Tensor");
}

}  // namespace sparseloom::python
