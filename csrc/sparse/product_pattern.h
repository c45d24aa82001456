// Where the product of two sparse matrices has entries.
#pragma once

#include <sparseloom/pattern.h>

namespace sparseloom {

struct Product {
  Pattern pattern;
};

/// Returns the shape of the product.
Shape check_factors(const Pattern& a, const Pattern& b);

/// Computed once for a pair of patterns.
Pattern product_pattern(const Pattern& a, const Pattern& b);

/// Each pair of entries that the product multiplies, as int64.
struct ProductTerms {
  at::Tensor a_positions;
  at::Tensor b_positions;
  at::Tensor places;  // row-major, among all elements of the product
};

/// Those of `count` entries of `a`, from `first` on. In plain torch ops.
ProductTerms product_terms(const Pattern& a, const Pattern& b, const c10::SymInt& first,
                           const c10::SymInt& count);

}  // namespace sparseloom
