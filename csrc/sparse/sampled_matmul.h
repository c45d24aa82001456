#pragma once

#include <sparseloom/pattern.h>

namespace sparseloom {

/// Requires floating `q` and `k` that have a row for each row and column, and agree in all else.
void check_queries_and_keys(std::string_view op, const Pattern& pattern, const at::Tensor& q,
                            const at::Tensor& k);

/// `q[i] . k[j]` for each entry (i, j), where both have the same heads.
at::Tensor entry_dots(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k);

}  // namespace sparseloom
