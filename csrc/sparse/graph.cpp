#include <sparseloom/graph.h>
#include <sparseloom/ops.h>

#include "csrc/sparse/coalesce.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/permute.h"

namespace sparseloom {
namespace {

Looped derive_looped(const Pattern& pattern) {
  const at::Tensor rows = dense_index(pattern, Axis::Rows);
  const at::Tensor col = dense_index(pattern, Axis::Columns);
  const at::Tensor is_loop = rows == col;
  const at::Tensor kept = is_loop.logical_not().nonzero().squeeze(1);
  const at::Tensor dropped = is_loop.nonzero().squeeze(1);
  const at::Tensor nodes =
      at::arange(pattern.sym_rows().min(pattern.sym_columns()), rows.options());
  const at::Tensor last_loops =
      at::full_symint(nodes.sym_sizes(), pattern.sym_nnz(), nodes.options())
          .scatter_reduce(0, rows.index_select(0, dropped), dropped, "amax",
                          /*include_self=*/false);

  const auto listed = [&](const at::Tensor& ends) {
    return at::cat({nodes, ends.index_select(0, kept)});
  };
  const auto [looped, order] = sort_entries(
      {"with_self_loops", "A"}, at::stack({listed(rows), listed(col)}), pattern.sym_shape());
  const at::Tensor places = unpermute(at::arange(order.sym_size(0), order.options()), order);
  return {looped, permute(at::cat({last_loops, kept}), order), places.index_select(0, nodes)};
}

Looped find_looped(const Pattern& given) {
  TORCH_CHECK(!given.is_batched(), "with_self_loops: A must be one matrix, but has shape ",
              given.sym_shape());
  const Pattern pattern = checked("with_self_loops", given);
  const auto derive = [&] {
    check(pattern.device());  // Torch indexes by the pattern.
    return derive_looped(pattern);
  };
  PatternCache* cache = PatternCache::of(pattern);
  return cache != nullptr ? cache->looped(derive) : derive();
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> self_loops_kernel(
    const Pattern& pattern) {
  const auto [looped, origins, loops] = find_looped(pattern);
  return {looped.crow(), looped.col(), origins.clone(), loops.clone()};
}

const PatternOp<decltype(self_loops_kernel)> self_loops_op("sparseloom::_self_loops");

}  // namespace

Looped with_self_loops(const Pattern& pattern) {
  if (is_plain(pattern)) {
    return find_looped(pattern);
  }
  const auto [crow, col, origins, loops] = self_loops_op(pattern);
  return {Pattern::from_stored(crow, col, pattern.sym_shape()), origins, loops};
}

CSR with_self_loops(const CSR& a, const at::Scalar& fill) {
  const Looped looped = with_self_loops(a.pattern());
  const at::Tensor filler = a.values().new_full_symint(concat({1}, heads_of(a.values())), fill);
  return {looped.pattern, at::cat({a.values(), filler}).index_select(0, looped.origins)};
}

CSR normalize_by_degrees(const CSR& a) {
  TORCH_CHECK(a.values().dim() == 1, "normalize_by_degrees: A must have one value for each entry, ",
              "but its values have shape ", a.values().sym_sizes());
  const CSR wide = a.with_values(to_math(a.values()));
  const at::Tensor degrees = sum(wide, -1);
  const at::Tensor scales = degrees.masked_fill(degrees <= 0, INFINITY).rsqrt();
  return mul(mul(wide, scales.unsqueeze(-1)), scales.unsqueeze(-2)).to(a.values().scalar_type());
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_sized_by_data_op<self_loops_op, self_loops_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
