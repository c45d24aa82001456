// Threads share patterns, with their caches, and a module that serves. Each must get what it gets
// alone. `make test-races` runs this under ThreadSanitizer.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <sparseloom/sparseloom.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>
#include <thread>

namespace sparseloom {
namespace {

constexpr int kThreads = 4;
constexpr int kSteps = 60;
constexpr int64_t kNodes = 200;  // enough for results that the allocator keeps
constexpr int64_t kHeads = 4;
constexpr int64_t kDim = 32;

Embedding make_embedding() {
  const auto fixed = std::make_shared<TableConfig>(
      TableConfig{.vocabulary_size = kNodes, .dim = kDim, .name = "fixed"});
  const auto dynamic = std::make_shared<TableConfig>(TableConfig{
      .dim = kDim, .name = "dynamic", .dynamic = DynamicConfig{.capacity = kNodes / 2}});
  return Embedding(FeatureConfigs{{"a", {fixed}}, {"b", {dynamic}}}, optim::Adam{});
}

/// Made from one seed, so that two are equal but have caches of their own.
struct World {
  World() {
    at::manual_seed(0);
    for (int i = 0; i < 7; ++i) {  // More than a pattern keeps unions for.
      patterns.push_back(
          CSR::from_dense(at::rand({kNodes, kNodes}).lt(0.1).to(at::kFloat)).pattern());
    }
    for (int i = 0; i <= kThreads; ++i) {
      embeddings.push_back(make_embedding());
    }
    embeddings.back()->eval();
  }

  std::vector<Pattern> patterns;
  std::vector<Embedding> embeddings;  // one for each thread, and one that all of them read
};

class Worker {
 public:
  Worker(World& world, int index)
      : world_(world),
        embedding_(world.embeddings[index]),
        choices_(index),
        generator_(at::detail::createCPUGenerator(index)) {}

  std::vector<at::Tensor> run() {
    std::vector<at::Tensor> results;
    embedding_->enqueue(batch());
    for (int step = 0; step < kSteps; ++step) {
      const NamedTensors rows = embedding_->dequeue();
      embedding_->enqueue(batch());
      const at::Tensor served = world_.embeddings.back()->forward(batch()).at("a");
      const at::Tensor x =
          (rows.at("a") + rows.at("b") + served).unsqueeze(1).repeat({1, kHeads, 1});
      const at::Tensor result = random_op(x);
      result.square().sum().backward();
      embedding_->apply_gradients();
      results.push_back(result.detach());
    }
    return results;
  }

 private:
  Features batch() {
    const at::Tensor ids = at::randint(kNodes, {kNodes}, generator_, at::kLong);
    return {{"a", ids}, {"b", ids}};
  }

  CSR matrix() {
    const Pattern& pattern = world_.patterns[choices_() % world_.patterns.size()];
    return {pattern, at::rand({pattern.nnz(), kHeads}, generator_).requires_grad_()};
  }

  at::Tensor random_op(const at::Tensor& x) {
    const CSR a = matrix();
    const CSR b = matrix();
    switch (choices_() % 6) {
      case 0:
        return matmul(softmax(a + b), x);
      case 1:
        return matmul(maximum(a, b.transpose()), x);
      case 2:
        return matmul(softmax(a, /*dim=*/0) * b, x);
      case 3:
        return sum(log_softmax(sampled_matmul(minimum(a, b), x, x)), 0);
      case 4:
        return sum(edge_scores(a, x.sum(2), x.mean(2)) * 0.5, 1);
      default:
        return attention(x, x, x, a);
    }
  }

  World& world_;
  Embedding embedding_;
  std::mt19937 choices_;
  at::Generator generator_;
};

TEST(Stress, ThreadsGetWhatTheyGetAlone) {
  World shared;
  std::array<std::vector<at::Tensor>, kThreads> together;
  {
    std::array<std::jthread, kThreads> threads;
    for (int i = 0; i < kThreads; ++i) {
      threads[i] = std::jthread([&, i] { together[i] = Worker(shared, i).run(); });
    }
  }
  World quiet;
  for (int i = 0; i < kThreads; ++i) {
    const std::vector<at::Tensor> alone = Worker(quiet, i).run();
    for (int step = 0; step < kSteps; ++step) {
      ASSERT_TRUE(at::equal(together[i][step], alone[step])) << "thread " << i << ", step " << step;
    }
  }
}

TEST(Stress, LookupsSeeWholeStepsWhileATableGrows) {
  const auto table =
      std::make_shared<TableConfig>(TableConfig{.dim = kDim,
                                                .name = "t",
                                                .initializer = {Initializer::Kind::Constant},
                                                .dynamic = DynamicConfig{}});
  Embedding embedding(FeatureConfigs{{"x", {table}}}, optim::SGD{1});
  const at::Tensor first_ids = at::arange(kNodes, at::kLong);
  std::array<std::jthread, kThreads - 1> readers;
  for (std::jthread& reader : readers) {
    reader = std::jthread([&](const std::stop_token& stop) {
      const at::NoGradGuard no_grad;
      while (!stop.stop_requested()) {
        const at::Tensor rows = embedding->forward({{"x", first_ids}}).at("x");
        ASSERT_TRUE(rows.min().equal(rows.max()));
      }
    });
  }
  for (int64_t step = 1; step <= kSteps; ++step) {
    embedding->forward({{"x", at::arange(step * kNodes, at::kLong)}}).at("x").sum().backward();
    embedding->apply_gradients();
  }
  EXPECT_EQ(embedding->table("t")[0][0].item<float>(), -kSteps);
}

}  // namespace
}  // namespace sparseloom
