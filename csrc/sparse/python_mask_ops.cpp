#include <sparseloom/masks.h>

#include "csrc/sparse/python_ops.h"

namespace sparseloom::python {
namespace {

Tensor window_ranges(const Tensor& like, c10::SymInt n, c10::SymInt left, c10::SymInt right) {
  return Band::window(n, left, right, like.device()).ranges();
}

Tensor causal_ranges(const Tensor& like, c10::SymInt n) {
  return Band::causal(n, like.device()).ranges();
}

Tensor document_ranges(const Tensor& lengths) { return Band::documents(lengths).ranges(); }
Tensor shared_ranges(const Tensor& a, const Tensor& b) { return (Band(a) & Band(b)).ranges(); }
PatternParts band_pattern(const Tensor& ranges) { return parts_of(Band(ranges).pattern()); }
PatternParts mask_pattern(const Tensor& mask) { return parts_of(pattern_of_mask(mask)); }

PatternParts within_band(const Pattern& pattern, const Tensor& ranges) {
  return parts_of(pattern & Band(ranges));
}

PatternParts combined(const Pattern& a, const Tensor& crow, const Tensor& col, SymSizes shape,
                      bool is_union) {
  const Pattern b = Pattern::from_stored(crow, col, shape);
  return parts_of(is_union ? a | b : a & b);
}

Tensor transformer_attention(const Pattern& pattern, const Tensor& query, const Tensor& key,
                             const Tensor& value, double dropout_p, std::optional<double> scale,
                             bool enable_gqa) {
  return scaled_dot_product_attention(query, key, value, pattern, dropout_p, scale, enable_gqa);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_composite_op(library, "_band_window",
                      "(Tensor like, SymInt n, SymInt left, SymInt right) -> Tensor",
                      window_ranges);
  define_composite_op(library, "_band_causal", "(Tensor like, SymInt n) -> Tensor", causal_ranges);
  define_composite_op(library, "_band_documents", "(Tensor lengths) -> Tensor", document_ranges);
  define_composite_op(library, "_band_and", "(Tensor a, Tensor b) -> Tensor", shared_ranges);
  define_composite_op(library, "_band_pattern", "(Tensor ranges) -> (Tensor, Tensor)",
                      band_pattern);
  define_composite_op(library, "_pattern_from_mask", "(Tensor mask) -> (Tensor, Tensor)",
                      mask_pattern);
  define_on_pattern<within_band>(library, "_pattern_and_band",
                                 ", Tensor ranges) -> (Tensor, Tensor)");
  define_on_pattern<combined>(
      library, "_pattern_combine",
      ", Tensor b_crow, Tensor b_col, SymInt[] b_shape, bool is_union) -> (Tensor, Tensor)");
  define_on_pattern<transformer_attention>(
      library, "_pattern_scaled_dot_product_attention",
      ", Tensor query, Tensor key, Tensor value, float dropout_p, float? scale, bool enable_gqa) "
      "-> Tensor");
}

}  // namespace sparseloom::python
