#include "csrc/sparse/mul_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

void compare_mul(const Integers& lengths, int64_t rows_per_run = 1, int64_t heads = 1,
                 Dtype dtype = Dtype::Float32, bool misaligned = false) {
  const TestPattern pattern(lengths);
  const Runs runs{pattern.crow.indices(), pattern.rows / rows_per_run, rows_per_run, pattern.nnz,
                  heads};
  const Array values = Array::random(dtype, pattern.nnz * heads, misaligned);
  const Array factors = Array::random(math_dtype(dtype), runs.count);
  Array out(dtype, values.size());
  expect_same(MulArgs{runs, dtype, values.data(), factors.data(), out.data()}, {{out}});

  if (std::ranges::count(kFloatingDtypes, dtype) > 0) {
    const Array grad = Array::random(dtype, values.size());
    Array grad_factors(math_dtype(dtype), runs.count);
    expect_same(MulBackwardArgs{runs, dtype, values.data(), grad.data(), grad_factors.data()},
                {{grad_factors, 30}});
  }
}

TEST(Mul, OneRunAroundATile) {
  for (const int64_t length : {0, 1, 4095, 4096, 4097, 3 * 4096 + 5}) {
    compare_mul({length});
  }
}

TEST(Mul, RunsAcrossTiles) {
  compare_mul({0, 4096, 0, 0, 1, 9000, 3, 3284, 4095, 0});
  compare_mul({700, 0, 5000, 2, 0, 0, 1, 1}, 2, 3);
  compare_mul(among(300, 2, {0, 9000, 0}));
  compare_mul({});
}

TEST(Mul, MoreTilesThanThreads) { compare_mul(among(600, 0, {33 * 4096 + 1})); }

TEST(Mul, DtypesAndAlignment) {
  for (const Dtype dtype : kAllDtypes) {
    compare_mul({17000, 5}, 1, 1, dtype);
    compare_mul({5, 2100}, 1, 1, dtype, true);
  }
}

}  // namespace
}  // namespace sparseloom::testing
