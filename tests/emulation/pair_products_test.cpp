#include <sparseloom/embedding/pair_products_kernel.h>

#include "compare.h"

namespace sparseloom::testing {
namespace {

/// The fields are side by side in one array, and the upstream rows have a gap between them.
void compare_pair_products(int64_t examples, int64_t count, int64_t width, Dtype dtype) {
  const int64_t pairs = pairs_among(count);
  const int64_t field_bytes = width * (dtype == Dtype::Float64 ? 8 : 4);
  Array values = Array::random(dtype, examples * count * width);
  Array gradients(dtype, values.size());
  std::vector<Field> fields(count);
  for (int64_t i = 0; i < count; ++i) {
    fields[i] = {values.as<char>() + i * field_bytes, gradients.as<char>() + i * field_bytes,
                 count * width};
  }
  Array out = Array::random(dtype, examples * (pairs + 2));
  expect_same(PairProductsArgs{fields, examples, width, dtype, out.data(), pairs + 2},
              {{out, static_cast<double>(width)}});
  const Array upstream = Array::random(dtype, examples * (pairs + 3));
  expect_same(PairProductsBackwardArgs{fields, examples, width, dtype, upstream.data(), pairs + 3},
              {{gradients, static_cast<double>(count)}});
}

TEST(PairProducts, Sizes) {
  for (const Dtype dtype : {Dtype::Float32, Dtype::Float64}) {
    compare_pair_products(1, 2, 1, dtype);
    compare_pair_products(17, 9, 17, dtype);
    compare_pair_products(3, 1, 4, dtype);
  }
  compare_pair_products(1, 161, 2, Dtype::Float32);  // More fields than one upload carries.
}

}  // namespace
}  // namespace sparseloom::testing
