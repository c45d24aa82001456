#include "csrc/sparse/attention_kernel.h"
#include "csrc/sparse/cuda/long_rows.cuh"
#include "patterns.h"

namespace sparseloom::testing {
namespace {

struct Options {
  int64_t heads;
  int64_t key_dim;
  int64_t value_dim;
  Dtype dtype = Dtype::Float32;
  bool dropout = false;
  bool misaligned = false;
  const Array* bias = nullptr;
};

void compare_attention(const TestPattern& pattern, const Options& options) {
  const auto [heads, key_dim, value_dim, dtype, dropout, misaligned, bias] = options;
  SCOPED_TRACE(::testing::Message() << heads << " heads of " << key_dim << " and " << value_dim);
  const int64_t queries = pattern.flat_rows() * heads;
  const Array q = Array::random(dtype, queries * key_dim);
  const Array k = Array::random(dtype, pattern.flat_columns() * heads * key_dim);
  const Array v = Array::random(dtype, pattern.flat_columns() * heads * value_dim, misaligned);
  Array keep(Dtype::UInt8, pattern.nnz * heads);
  for (int64_t i = 0; i < keep.size(); ++i) {
    keep.set(i, random_below(4) > 0);
  }
  const AttentionInputs inputs{.pattern = pattern.view(),
                               .heads = heads,
                               .key_dim = key_dim,
                               .value_dim = value_dim,
                               .dtype = dtype,
                               .scale = 0.7,
                               .keep_scale = dropout ? 4.0 / 3 : 1,
                               .q = q.data(),
                               .k = k.data(),
                               .v = v.data(),
                               .bias = bias != nullptr ? bias->data() : nullptr,
                               .keep = dropout ? keep.as<bool>() : nullptr};

  // The devices may choose different shifts, so each backward pass gets its own normalizers.
  Array out(dtype, queries * value_dim);
  Array cuda_normalizers(math_dtype(dtype), queries * 2);
  Array cpu_normalizers(math_dtype(dtype), queries * 2);
  Array cuda_out = out;
  emulate(AttentionArgs{inputs, cuda_out.data(), cuda_normalizers.data()});
  reference(AttentionArgs{inputs, out.data(), cpu_normalizers.data()});
  EXPECT_TRUE(are_close(cuda_out, out, 0.5));

  const Array grad = Array::random(dtype, out.size());
  const TestTranspose columns(pattern);
  std::vector<Array> actual{
      {dtype, q.size()}, {dtype, k.size()}, {dtype, v.size()}, {dtype, keep.size()}};
  std::vector<Array> expected = actual;
  const auto backward = [&](const Array& normalizers, std::vector<Array>& results) {
    return AttentionBackwardArgs{.inputs = inputs,
                                 .transposed = columns.pattern.view(),
                                 .order = columns.order.indices(),
                                 .out = out.data(),
                                 .normalizers = normalizers.data(),
                                 .grad_out = grad.data(),
                                 .grad_q = results[0].data(),
                                 .grad_k = results[1].data(),
                                 .grad_v = results[2].data(),
                                 .grad_bias = bias != nullptr ? results[3].data() : nullptr};
  };
  emulate(backward(cuda_normalizers, actual));
  reference(backward(cpu_normalizers, expected));
  EXPECT_TRUE(are_close(actual[0], expected[0], 1)) << "grad_q";
  EXPECT_TRUE(are_close(actual[1], expected[1], 4)) << "grad_k";
  EXPECT_TRUE(are_close(actual[2], expected[2], 4)) << "grad_v";
  EXPECT_TRUE(are_close(actual[3], expected[3], 1)) << "grad_bias";
}

TEST(Attention, Thresholds) {
  compare_attention(TestPattern(among(900, 1, threshold_lengths(1))), {1, 4, 4});
  compare_attention(TestPattern(threshold_lengths(8), Dtype::Int64), {2, 16, 8});
  compare_attention(TestPattern(threshold_lengths(32), Dtype::Int32, 2), {3, 24, 40});
}

TEST(Attention, ThresholdsInColumns) {
  compare_attention(TestTranspose(TestPattern(threshold_lengths(8))).pattern, {2, 16, 8});
  compare_attention(TestTranspose(TestPattern(mixed_lengths(), Dtype::Int64, 2)).pattern,
                    {3, 8, 40});
}

TEST(Attention, FeaturesAroundEachWidth) {
  const TestPattern pattern({3, 0, 9, 1, 17, 4}, Dtype::Int32, 2);
  for (const int64_t key_dim : {1, 4, 33, 132}) {
    for (const int64_t value_dim : {1, 3, 32, 128, 132}) {
      compare_attention(pattern, {3, key_dim, value_dim});
    }
  }
}

TEST(Attention, DtypesDropoutAndBias) {
  const TestPattern pattern(mixed_lengths());
  for (const Dtype dtype : kFloatingDtypes) {
    const Array bias = Array::random(dtype, pattern.nnz * 2);
    compare_attention(pattern, {2, 8, 8, dtype, true, false, &bias});
    compare_attention(pattern, {1, 8, 8, dtype, true, true});
    compare_attention(TestPattern({3, 0, 9}), {2, 264, 264, dtype});
  }
}

TEST(Attention, EveryTileOfAWideVectorSeesTheSameScore) {
  // A row's only entry has a weight of exactly 1, however large its score is.
  const TestPattern pattern({1});
  for (const int64_t dim : {97, 640}) {
    Array q = Array::random(Dtype::Float32, dim);
    for (int64_t i = 0; i < dim; ++i) {
      q.set(i, q[i] * 1e6);
    }
    const Array k = Array::random(Dtype::Float32, dim);
    const Array grad = Array::random(Dtype::Float32, dim);
    const AttentionInputs inputs{pattern.view(), 1,        dim,     dim, Dtype::Float32, 1, 1,
                                 q.data(),       k.data(), k.data()};
    Array out(Dtype::Float32, dim);
    Array normalizers(Dtype::Float32, 2);
    emulate(AttentionArgs{inputs, out.data(), normalizers.data()});
    std::vector<Array> grads(3, out);
    const TestTranspose columns(pattern);
    emulate(AttentionBackwardArgs{inputs, columns.pattern.view(), columns.order.indices(),
                                  out.data(), normalizers.data(), grad.data(), grads[0].data(),
                                  grads[1].data(), grads[2].data()});
    EXPECT_TRUE(are_close(grads[2], grad)) << dim;
  }
}

TEST(Attention, InfinitiesAndNaN) {
  // Each head gets its own kind of row. In the last two, one entry has all the weight.
  constexpr int64_t kHeads = 5;
  const TestPattern pattern(mixed_lengths());
  Array bias = Array::random(Dtype::Float32, pattern.nnz * kHeads);
  for (int64_t entry = 0; entry < pattern.nnz; ++entry) {
    bias.set(entry * kHeads, -INFINITY);
    bias.set(entry * kHeads + 3, -INFINITY);
  }
  for (int64_t row = 0; row < pattern.rows; ++row) {
    if (const int64_t last = pattern.start(row + 1) - 1; last >= pattern.start(row)) {
      bias.set(last * kHeads + 1, NAN);
      bias.set(last * kHeads + 2, INFINITY);
      bias.set(last * kHeads + 3, -2);
      bias.set(last * kHeads + 4, 100);
    }
  }
  compare_attention(pattern, {.heads = kHeads, .key_dim = 1, .value_dim = 2, .bias = &bias});
}

TEST(Attention, SplitRowsAndColumns) {
  const TestPattern pattern({2, cuda::kLeastPartLength + 70});
  compare_attention(pattern, {2, 2, 4, Dtype::Float64});
  compare_attention(TestTranspose(pattern).pattern, {2, 2, 4, Dtype::Float64});
}

TEST(Attention, Empty) {
  compare_attention(TestPattern(Integers{}), {1, 4, 4});
  compare_attention(TestPattern({0, 0}), {2, 4, 4});
}

}  // namespace
}  // namespace sparseloom::testing
