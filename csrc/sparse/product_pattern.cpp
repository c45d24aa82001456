#include "csrc/sparse/product_pattern.h"

#include <c10/util/safe_numerics.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/product_kernel.h"

namespace sparseloom {
namespace {

using CrowAndCol = std::tuple<at::Tensor, at::Tensor>;

at::ScalarType product_index_type(const Pattern& a, const Pattern& b, int64_t nnz) {
  return nnz > INT32_MAX ? at::kLong : at::result_type(a.stored_col(), b.stored_col());
}

CrowAndCol product_on_cpu(const Pattern& a, const Pattern& b) {
  const at::Tensor crow = empty_output(a.stored_crow().sizes(), at::kLong);
  at::Tensor col;
  launch_on_cpu(ProductPatternArgs{view_of(a), view_of(b), crow.mutable_data_ptr<int64_t>(),
                                   [&](int64_t nnz) {
                                     col = empty_output({nnz}, product_index_type(a, b, nnz));
                                     return mutable_indices_of(col);
                                   }});
  return {crow.to(col.dtype()), col};
}

/// There may be far more terms than entries, so they are sorted a part at a time.
CrowAndCol product_by_sorting(const Pattern& a, const Pattern& b) {
  constexpr int64_t kTermsAtOnce = 1 << 24;
  check(a.device());  // Torch indexes by the patterns.
  const auto distinct = [](const at::Tensor& places) {
    return std::get<0>(at::unique_consecutive(std::get<0>(places.sort())));
  };
  const at::Tensor ends =
      b.stored_crow().diff().index_select(0, dense_index(a, Axis::Columns)).cumsum(0);
  const int64_t terms = a.nnz() == 0 ? 0 : ends[-1].item<int64_t>();
  const at::Tensor limits = at::arange(1, ceil_div(terms, kTermsAtOnce) + 1, ends.options());
  const at::Tensor stops =
      at::searchsorted(ends, limits * kTermsAtOnce, /*out_int32=*/false, /*right=*/true).cpu();
  std::vector<at::Tensor> parts{ends.new_empty(0)};
  for (int64_t first = 0;
       const int64_t stop : at::IntArrayRef(stops.const_data_ptr<int64_t>(), stops.numel())) {
    parts.push_back(distinct(product_terms(a, b, first, stop - first).places));
    first = stop;
  }
  const at::Tensor places = parts.size() > 2 ? distinct(at::cat(parts)) : parts.back();
  const int64_t columns = std::max<int64_t>(b.shape().back(), 1);
  const at::ScalarType index_type = product_index_type(a, b, places.numel());
  return {at::_convert_indices_from_coo_to_csr(places.div(columns, "floor"),
                                               a.stored_crow().numel() - 1, index_type == at::kInt),
          places.remainder(columns).to(index_type)};
}

Pattern find_product(const Pattern& given_a, const Pattern& given_b) {
  const Shape shape = check_factors(given_a, given_b);
  const Pattern a = checked("matmul", given_a, "a_");
  const Pattern b = checked("matmul", given_b, "b_");
  int64_t elements = 0;
  TORCH_CHECK(b.shape().back() <= kMaxRows &&
                  !c10::mul_overflows(a.stored_crow().numel(), b.shape().back(), &elements),
              "matmul: a product of sparse matrices may have at most 2^40 columns and 2^63 ",
              "elements, but has shape ", c10::SymIntArrayRef(shape));
  PatternCache* a_cache = PatternCache::of(a);
  PatternCache* b_cache = PatternCache::of(b);
  const bool is_cached = a_cache != nullptr && b_cache != nullptr;
  const auto derive = [&] {
    const auto [crow, col] = a.device().is_cpu() ? product_on_cpu(a, b) : product_by_sorting(a, b);
    return Product{is_cached ? PatternCache::adopt(crow, col, shape)
                             : Pattern::from_stored(crow, col, shape)};
  };
  return (is_cached ? a_cache->product_with(*b_cache, derive) : derive()).pattern;
}

CrowAndCol product_pattern_kernel(const Pattern& a, const at::Tensor& b_crow,
                                  const at::Tensor& b_col, c10::SymIntArrayRef b_shape) {
  const Pattern b = Pattern::from_stored(b_crow, b_col, b_shape);
  const Pattern found = find_product(a, b);
  TORCH_CHECK(found.stored_col().scalar_type() == product_index_type(a, b, 0),
              "matmul: a product this large needs int64 indices");
  return {found.crow(), found.col()};
}

const PatternOp<decltype(product_pattern_kernel)> product_pattern_op(
    "sparseloom::_product_pattern");

}  // namespace

Shape check_factors(const Pattern& a, const Pattern& b) {
  const c10::SymIntArrayRef b_shape = b.sym_shape();
  check_sizes({"matmul", "B"}, "leading sizes", b_shape.slice(0, b_shape.size() - 1),
              dense_rows(a, Axis::Columns));
  check_same_device({"matmul", "B"}, b.stored_col(), a.stored_col());
  return concat(dense_rows(a, Axis::Rows), b.sym_columns());
}

Pattern product_pattern(const Pattern& a, const Pattern& b) {
  if (is_plain(a) && is_plain(b)) {
    return find_product(a, b);
  }
  const Shape shape = check_factors(a, b);
  const auto [crow, col] = product_pattern_op(a, b.stored_crow(), b.stored_col(), b.sym_shape());
  return Pattern::from_stored(crow, col, shape);
}

ProductTerms product_terms(const Pattern& a, const Pattern& b, const c10::SymInt& first,
                           const c10::SymInt& count) {
  const at::Tensor b_crow = b.stored_crow().to(at::kLong);
  const at::Tensor b_rows = dense_index(a, Axis::Columns).narrow_symint(0, first, count);
  const at::Tensor stops = b_crow.index_select(0, b_rows + 1);
  const at::Tensor lengths = stops - b_crow.index_select(0, b_rows);
  const at::Tensor owners = at::repeat_interleave(lengths);
  const at::Tensor b_positions = (stops - lengths.cumsum(0)).index_select(0, owners) +
                                 at::arange(owners.sym_size(0), owners.options());
  const at::Tensor a_positions = owners + first;
  return {a_positions, b_positions,
          dense_index(a, Axis::Rows).index_select(0, a_positions) * b.sym_columns() +
              b.stored_col().index_select(0, b_positions)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_sized_by_data_op<product_pattern_op, product_pattern_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA
      ", Tensor b_crow, Tensor b_col, SymInt[] b_shape) -> (Tensor, Tensor)");
}

}  // namespace sparseloom
