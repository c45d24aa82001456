// Planning a union, and replaying the plan.
#include "csrc/sparse/merge_kernel.h"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

constexpr int64_t kWordsPerBlock = sizeof(PlanBlock) / sizeof(int64_t);

struct Union {
  Union(const TestPattern& a, const TestPattern& b)
      : a_nnz(a.nnz),
        b_nnz(b.nnz),
        plan(Array::of_indices(Dtype::Int64,
                               Integers(ceil_div(a.nnz + b.nnz, 64) * kWordsPerBlock))) {
    Array crow(a.crow.dtype(), a.crow.size());
    expect_same(UnionArgs{a.view(), b.view(), crow.mutable_indices(), plan.as<PlanBlock>()},
                {{crow}, {plan}});
    nnz = crow.indices()[a.flat_rows()];

    Array col(a.col.dtype(), nnz);
    const MergeInputs columns{MergeOp::Maximum, plan.as<PlanBlock>(), nnz,         a_nnz, b_nnz, 1,
                              col.dtype(),      a.col.data(),         b.col.data()};
    expect_same(MergeArgs{columns, col.data()}, {{col}});

    Array in_a(Dtype::Int64, a_nnz + b_nnz - nnz);
    Array in_b(Dtype::Int64, in_a.size());
    expect_same(IntersectionArgs{plan.as<PlanBlock>(), nnz, in_a.as<int64_t>(), in_b.as<int64_t>()},
                {{in_a}, {in_b}});
  }

  int64_t a_nnz;
  int64_t b_nnz;
  int64_t nnz;
  Array plan;
};

Union union_of(const Integers& a_lengths, const Integers& b_lengths, int64_t columns) {
  return {TestPattern(a_lengths, Dtype::Int32, 1, columns),
          TestPattern(b_lengths, Dtype::Int32, 1, columns)};
}

void compare_replays(Union merged, int64_t heads, Dtype dtype = Dtype::Float32) {
  const bool floating = std::ranges::count(kFloatingDtypes, dtype) > 0;
  Array a = Array::random(dtype, merged.a_nnz * heads);
  Array b = Array::random(dtype, merged.b_nnz * heads);
  for (Array* side : {&a, &b}) {
    for (int64_t i = 0; i < side->size(); i += 1 + random_below(4)) {
      side->set(i, 0);  // for ties
    }
  }
  const Array alpha = Array::random(math_dtype(dtype), 1);
  const Array beta = Array::random(math_dtype(dtype), 1);
  const Array grad = Array::random(dtype, merged.nnz * heads);

  for (const MergeOp op : {MergeOp::Add, MergeOp::Maximum, MergeOp::Minimum}) {
    SCOPED_TRACE(::testing::Message() << "op " << static_cast<int>(op) << ", heads " << heads);
    if (op == MergeOp::Maximum && floating && a.size() > 0 && b.size() > 0) {
      a.set(0, NAN);
      b.set(b.size() - 1, NAN);
    }
    const bool adds = op == MergeOp::Add;
    MergeInputs inputs{op,
                       merged.plan.as<PlanBlock>(),
                       merged.nnz,
                       merged.a_nnz,
                       merged.b_nnz,
                       heads,
                       dtype,
                       a.data(),
                       b.data(),
                       adds ? alpha.data() : nullptr,
                       adds ? beta.data() : nullptr};
    Array out(dtype, grad.size());
    expect_same(MergeArgs{inputs, out.data()}, {{out, adds ? 1.0 : 0.0}});
    if (!floating) {
      continue;
    }
    Array grad_a(dtype, a.size());
    Array grad_b(dtype, b.size());
    if (adds) {
      Array grad_factors(math_dtype(dtype), 2);
      expect_same(
          MergeBackwardArgs{inputs, grad.data(), grad_a.data(), grad_b.data(), grad_factors.data()},
          {{grad_a}, {grad_b}, {grad_factors, 30}});
      inputs.a = inputs.b = nullptr;
    }
    expect_same(MergeBackwardArgs{inputs, grad.data(), grad_a.data(), grad_b.data(), nullptr},
                {{grad_a}, {grad_b}});
  }
}

TEST(Union, AroundABlockOfThePlanAndOfThreads) {
  for (const int64_t size : {1, 31, 32, 33, 63, 64, 65, 2047, 2048, 2049}) {
    compare_replays(union_of({size}, {size / 2}, size), 1);
    compare_replays(union_of({size / 3}, {size}, size), 1);
  }
}

TEST(Union, SkewedRows) {
  compare_replays(union_of(among(300, 2, {0, 3000, 0, 7}), among(300, 5, {0, 1, 2500, 0}), 6000),
                  1);
  const Union widest(TestPattern(mixed_lengths(), Dtype::Int64, 2, int64_t{1} << 62),
                     TestPattern(Integers(66, 9), Dtype::Int64, 2, int64_t{1} << 62));
  union_of(Integers(400, 30), Integers(400, 31), 100);  // More than 256 blocks of the plan.
}

TEST(Union, Empty) {
  compare_replays(union_of({}, {}, 4), 1);
  compare_replays(union_of({0, 0}, {0, 0}, 4), 1);
  compare_replays(union_of({0, 70}, {0, 0}, 99), 1);
  compare_replays(union_of({0, 0}, {70, 0}, 99), 1);
}

TEST(Merge, Heads) {
  const Union merged = union_of({400, 0, 9}, {300, 5, 50}, 1000);
  for (const int64_t heads : {2, 3, 8, 16, 32, 33}) {
    compare_replays(merged, heads);
  }
}

TEST(Merge, Dtypes) {
  const Union merged = union_of({40, 0, 9}, {30, 5, 50}, 100);
  for (const Dtype dtype : kAllDtypes) {
    compare_replays(merged, 1, dtype);
    compare_replays(merged, 2, dtype);
  }
}

TEST(Merge, ADamagedPlanStaysInBounds) {
  // All of A's entries lie before it, and B's last runs over its end.
  const PlanBlock plan[] = {{~uint64_t{0}, uint64_t{1} << 32 | 1, -70, 3}};
  const Array a = Array::random(Dtype::Float32, 4);
  Array b = Array::random(Dtype::Float32, 4);
  b.set(3, 5);
  Array out(Dtype::Float32, 64);
  emulate(MergeArgs{{MergeOp::Maximum, plan, 64, 4, 4, 1, Dtype::Float32, a.data(), b.data()},
                    out.data()});
  EXPECT_EQ(out[0], 5);
  EXPECT_EQ(out[1], 0);
  EXPECT_EQ(out[32], 0);
}

}  // namespace
}  // namespace sparseloom::testing
