// What two patterns of one shape have together. Each is computed once for a pair of patterns.
#pragma once

#include <sparseloom/pattern.h>

#include <optional>

namespace sparseloom {

struct Union {
  /// Empty when the union has just the entries of `a`, which must not keep itself alive.
  std::optional<Pattern> pattern;
  at::Tensor plan;  // PlanBlocks, as int64 [blocks, 4]
};

struct Intersection {
  Pattern pattern;
  at::Tensor a_positions;  // where each entry is in `a`, as int64
  at::Tensor b_positions;
};

/// Errors name `op`, and the arguments `a_crow` to `b_col`.
Union union_of(std::string_view op, const Pattern& a, const Pattern& b);
Intersection intersection_of(std::string_view op, const Pattern& a, const Pattern& b);

enum class Side { A, B };

/// Where each of a union's `nnz` entries is on one side, or `missing` if it is not there.
at::Tensor union_sources(const at::Tensor& plan, const c10::SymInt& nnz, Side side,
                         const c10::SymInt& missing);

}  // namespace sparseloom
