#include "csrc/sparse/product_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

Integers random_lengths(int64_t count, int64_t longest) {
  Integers lengths(count);
  std::ranges::generate(lengths, [=] { return random_below(longest + 1); });
  return lengths;
}

/// The places that terms reach, as the CPU finds them.
TestPattern pattern_of_product(const TestPattern& a, const TestPattern& b) {
  Integers crow(a.flat_rows() + 1), col;
  reference(ProductPatternArgs{a.view(), b.view(), crow.data(), [&](int64_t nnz) {
                                 col.resize(nnz);
                                 return MutableIndices{col.data(), true};
                               }});
  TestPattern c(Integers(a.flat_rows()), Dtype::Int64, a.batch, b.columns);
  c.nnz = std::ssize(col);
  c.crow = Array::of_indices(Dtype::Int64, crow);
  c.col = Array::of_indices(Dtype::Int64, col);
  return c;
}

void compare_products(int64_t batch, int64_t rows, int64_t inner, int64_t columns, int64_t heads,
                      Dtype dtype, Dtype index_dtype) {
  const TestPattern a(random_lengths(batch * rows, inner), index_dtype, batch, inner);
  const TestPattern b(random_lengths(batch * inner, 1 + columns / 8), Dtype::Int32, batch, columns);
  const TestPattern c = pattern_of_product(a, b);
  const ProductPatterns patterns{a.view(), b.view(), c.view(), heads, dtype};
  Array a_values = Array::random(dtype, a.nnz * heads);
  const Array b_values = Array::random(dtype, b.nnz * heads);
  Array c_values(dtype, c.nnz * heads);
  expect_same(ProductArgs{patterns, a_values.data(), b_values.data(), c_values.data()},
              {{c_values, 4}});
  expect_same(ProductBackwardArgs{patterns, c_values.data(), b_values.data(), a_values.data()},
              {{a_values, 16}});
}

TEST(Product, OneMatrix) { compare_products(1, 40, 33, 70, 1, Dtype::Float32, Dtype::Int32); }
TEST(Product, BatchWithHeads) { compare_products(3, 7, 5, 9, 3, Dtype::Float64, Dtype::Int64); }
TEST(Product, OneColumn) { compare_products(1, 300, 1, 1, 1, Dtype::Float32, Dtype::Int64); }

}  // namespace
}  // namespace sparseloom::testing
