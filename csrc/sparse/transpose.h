#pragma once

#include <sparseloom/pattern.h>

namespace sparseloom {

struct Transposed {
  Pattern pattern;
  at::Tensor order;  // where each of its entries is in the original, as int64
};

/// Computed once for each pattern.
Transposed transposed(const Pattern& pattern);

/// The same for use inside kernels, where tensors are always plain and `pattern` is checked.
Transposed transposed_for_kernel(const Pattern& pattern);

/// For kernels that can walk either way: the transpose, or `pattern` itself with no order.
inline Transposed oriented(const Pattern& pattern, bool transpose) {
  return transpose ? transposed_for_kernel(pattern) : Transposed{pattern, {}};
}

/// The offsets of `count` groups, and the stable order that sorts a checked `index` into them.
std::tuple<at::Tensor, at::Tensor> sort_into_groups(const at::Tensor& index, int64_t count);

}  // namespace sparseloom
