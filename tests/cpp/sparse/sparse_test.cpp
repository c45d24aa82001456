#include <gtest/gtest.h>
#include <sparseloom/sparseloom.h>
#include <torch/csrc/autograd/autograd.h>

#include <set>
#include <thread>

#include "csrc/core/parallel.h"

namespace sparseloom {
namespace {

using Inputs = std::vector<at::Tensor>;

at::Tensor random(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

CSR random_matrix(at::IntArrayRef shape, double density = 0.5) {
  return CSR::from_dense(random(shape) * (at::rand(shape) < density));
}

/// Compares autograd with central differences along a random direction of each input.
void expect_gradients(const std::function<at::Tensor(const Inputs&)>& function, Inputs inputs) {
  constexpr double kStep = 1e-6;
  for (at::Tensor& input : inputs) {
    input = input.detach().requires_grad_();
  }
  const at::Tensor result = function(inputs);
  const at::Tensor upstream = at::randn_like(result);
  const Inputs gradients = torch::autograd::grad({result}, inputs, {upstream});
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor direction = at::randn_like(inputs[i]);
    const auto loss_at = [&](double step) {
      Inputs moved = inputs;
      moved[i] = inputs[i] + step * direction;
      return (function(moved) * upstream).sum().item<double>();
    };
    EXPECT_NEAR((gradients[i] * direction).sum().item<double>(),
                (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep), 1e-5)
        << "input " << i;
  }
}

/// The parameter is the number of heads, or 0 for none.
class SparseOps : public testing::TestWithParam<int64_t> {
 protected:
  SparseOps() { at::manual_seed(0); }

  at::Tensor with_heads(std::vector<int64_t> front, at::IntArrayRef back = {}) const {
    if (GetParam() > 0) {
      front.push_back(GetParam());
    }
    front.insert(front.end(), back.begin(), back.end());
    return random(front);
  }

  const CSR a = random_matrix({2, 7, 75});
  const CSR b = random_matrix({2, 7, 75});
};

TEST_P(SparseOps, SoftmaxGradients) {
  for (const int64_t dim : {-1, -2}) {
    expect_gradients([&](const Inputs& x) { return softmax(a.with_values(x[0]), dim).values(); },
                     {with_heads({a.nnz()})});
    expect_gradients(
        [&](const Inputs& x) { return log_softmax(a.with_values(x[0]), dim).values(); },
        {with_heads({a.nnz()})});
  }
}

TEST_P(SparseOps, MulGradients) {
  for (const at::Tensor& factor : {random({}), random({2, 1, 1}), random({7, 1}), random({75})}) {
    expect_gradients([&](const Inputs& x) { return mul(a.with_values(x[0]), x[1]).values(); },
                     {with_heads({a.nnz()}), factor});
  }
}

TEST_P(SparseOps, MergeGradients) {
  expect_gradients(
      [&](const Inputs& x) {
        const CSR left = a.with_values(x[0]);
        const CSR right = b.with_values(x[1]);
        return (add(maximum(left, right), minimum(left, right), x[2], x[3]) + left * right)
            .values();
      },
      {with_heads({a.nnz()}), with_heads({b.nnz()}), random({}), random({})});
}

TEST_P(SparseOps, ProductGradients) {
  expect_gradients([&](const Inputs& x) { return matmul(sampled_matmul(a, x[0], x[1]), x[2]); },
                   {with_heads({2, 7}, 19), with_heads({2, 75}, 19), with_heads({2, 75}, 37)});
  expect_gradients([&](const Inputs& x) { return sum(edge_scores(a, x[0], x[1]), -2); },
                   {with_heads({2, 7}), with_heads({2, 75})});
}

TEST_P(SparseOps, AttentionGradients) {
  expect_gradients([&](const Inputs& x) { return attention(x[0], x[1], x[2], a, 0.3, x[3]); },
                   {with_heads({2, 7}, 9), with_heads({2, 75}, 9), with_heads({2, 75}, 5),
                    with_heads({a.nnz()})});
}

INSTANTIATE_TEST_SUITE_P(Heads, SparseOps, testing::Values(0, 3, 9));

TEST(Sparse, SortsCoordinatesOfManyBuckets) {
  at::manual_seed(0);
  for (const auto& [rows, columns] : {std::pair{1, 3000}, {1000, 700}, {300'000, 2}}) {
    constexpr int64_t kEntries = 70'001;
    const at::Tensor row = at::randint(rows, {kEntries}, at::kLong);
    const at::Tensor column = at::randint(columns, {kEntries}, at::kLong);
    const at::Tensor values = at::randint(9, {kEntries}, at::kDouble);
    const at::Tensor expected =
        at::zeros({rows, columns}, at::kDouble).index_put({row, column}, values, true);
    const CSR found = CSR::from_coo(at::stack({row, column}), values, {rows, columns});
    EXPECT_TRUE(found.to_dense().equal(expected)) << rows << " x " << columns;
  }
}

TEST(Sparse, MatchesDenseInEveryFloatingType) {
  at::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    const CSR a = random_matrix({90, 300}).to(dtype);
    const CSR b = random_matrix({90, 300}, 0.1).to(dtype);
    const at::Tensor x = random({300, 11}).to(dtype);
    const at::Tensor dense = a.to_dense().to(at::kDouble);
    const at::Tensor weights = dense.masked_fill(dense == 0, -INFINITY).softmax(1);
    EXPECT_TRUE(maximum(a, b).to_dense().equal(at::maximum(a.to_dense(), b.to_dense())));
    EXPECT_TRUE((a - b).to_dense().equal(a.to_dense() - b.to_dense()));
    EXPECT_TRUE(a.transpose().to_dense().equal(a.to_dense().t()));
    EXPECT_TRUE(
        matmul(softmax(a), x).to(at::kDouble).allclose(weights.mm(x.to(at::kDouble)), 0, 0.01));
  }
}

// Operands this wide and this much reused are copied out a few heads at a time.
TEST(Sparse, WideOperandsMatchDense) {
  at::manual_seed(0);
  const CSR a = random_matrix({500, 500}, 0.05);
  const at::Tensor values = random({a.nnz(), 3});
  const at::Tensor x = random({500, 3, 45});
  const at::Tensor dense = a.with_values(values).to_dense();
  EXPECT_TRUE(matmul(a.with_values(values), x).allclose(at::einsum("ijh,jhd->ihd", {dense, x})));
  expect_gradients([&](const Inputs& in) { return attention(in[0], in[1], in[2], a, 0.01); },
                   {random(x.sizes()), random(x.sizes()), x});
}

// These kernels move whole vectors, so under a sanitizer this finds one that passes an array's end.
TEST_P(SparseOps, EveryDistanceFromTheEndOfABlock) {
  const int64_t heads = std::max<int64_t>(GetParam(), 1);
  for (int64_t count = 60; count < 150; ++count) {
    const Pattern full = CSR::from_dense(at::ones({1, count})).pattern();
    const Pattern half = random_matrix({1, count}).pattern();
    for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16}) {
      const at::Tensor a = at::randint(-3, 4, {count, heads}, dtype).requires_grad_();
      const at::Tensor b = at::randint(-3, 4, {half.nnz(), heads}, dtype).requires_grad_();
      const at::Tensor upstream = at::randint(-3, 4, a.sizes(), dtype);
      const at::Tensor found = maximum(CSR(full, a), CSR(half, b)).values();
      const at::Tensor expected = a.maximum(CSR(half, b).to_dense()[0]);
      ASSERT_TRUE(found.equal(expected)) << count << " of " << dtype;
      ASSERT_TRUE(at::cat(torch::autograd::grad({found}, {a, b}, {upstream}))
                      .equal(at::cat(torch::autograd::grad({expected}, {a, b}, {upstream}))));
      ASSERT_TRUE(sum(CSR(full, a), -1).equal(a.sum(0, /*keepdim=*/true)));
      ASSERT_TRUE(CSR(full, a).transpose().values().equal(a));
    }
  }
}

TEST(Sparse, NamesTheFirstBadIndex) {
  try {
    const Pattern pattern(at::tensor({0, 1, 3}), at::tensor({0, 9, 7}), {2, 10});
    FAIL() << "accepted " << pattern.nnz() << " unsorted entries";
  } catch (const c10::Error& error) {
    EXPECT_STREQ(error.what_without_backtrace(),
                 "Pattern: col must increase within a row, but row 1 has 7 after 9 at position 2");
  }
}

TEST(Parallel, TwoThreadsShareRowsByEntries) {
  const int threads_before = at::get_num_threads();
  at::set_num_threads(2);
  const std::vector<int64_t> crow{0, 300'000, 400'000, 500'000, 550'000, 599'000};
  std::mutex mutex;
  std::set<std::thread::id> threads;
  std::set<std::pair<int64_t, int64_t>> ranges;
  parallel_for_rows({crow.data(), true}, 5, 1, [&](int64_t begin, int64_t end) {
    const std::scoped_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
    ranges.emplace(begin, end);
  });
  at::set_num_threads(threads_before);
  EXPECT_EQ(threads.size(), 2);
  EXPECT_EQ(ranges, (decltype(ranges){{0, 1}, {1, 5}}));
}

}  // namespace
}  // namespace sparseloom
