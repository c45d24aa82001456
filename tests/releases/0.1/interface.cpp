// What a program that follows this release's docs may have written. It only has to build.
#include <sparseloom/sparseloom.h>

#include <iostream>

namespace release_0_1 {

namespace sl = sparseloom;
using Tensor = at::Tensor;

std::vector<sl::CSR> matrices(const Tensor& t, const sl::Pattern& pattern) {
  const sl::CSR a(pattern, t);
  const sl::CSR b(a.crow(), a.col(), a.values(), a.shape());
  return {sl::CSR(sl::Pattern(pattern.crow(), pattern.col(), pattern.shape()).to(at::kCPU), t),
          sl::CSR::from_coo(a.indices(), t, {a.nnz(), pattern.nnz()}),
          sl::CSR::from_edge_index(pattern.indices(), 3),
          sl::CSR::from_edge_index(t, 3, t),
          sl::CSR::from_dense(a.to_dense()),
          sl::CSR::from_torch(a.to_torch()),
          sl::CSR::from_torch(a.to_torch(at::kSparse)),
          sl::CSR::eye(3).with_values(t).transpose().to(pattern.device()).to(at::kDouble),
          sl::softmax(sl::softmax(a), -2),
          sl::log_softmax(sl::log_softmax(a), -2),
          sl::mul(sl::mul(sl::mul(a, t), 2), b),
          sl::add(sl::add(sl::add(a, b), b, 2, 3), b, t, t),
          sl::minimum(sl::maximum(a, b), b),
          sl::edge_scores(sl::edge_scores(a.pattern(), t, t), t, t),
          sl::sampled_matmul(sl::sampled_matmul(pattern, t, t), t, t),
          (a + b - a) * b * t * 2};
}

std::vector<Tensor> dense_results(const Tensor& t, const sl::CSR& a) {
  sl::check();
  return {sl::sum(a, -1),
          sl::matmul(a, t),
          sl::attention(t, t, t, a),
          sl::attention(t, t, t, a.pattern(), 0.5, t, 0.1),
          sl::segment_softmax(t, t),
          sl::segment_softmax(t, std::nullopt, t, 3, 0),
          sl::tpu_embedding_activations(t, t, 0, 1),
          sl::take_gradients(t).at({0, 1})};
}

std::vector<sl::optim::Optimizer> optimizers() {
  return {sl::optim::SGD{.learning_rate = 1, .common = {.clipvalue = 1.0, .l2 = 0.1}},
          sl::optim::Adagrad{.learning_rate = 1, .initial_accumulator_value = 0.1},
          sl::optim::RowwiseAdagrad{.learning_rate = 1},
          sl::optim::AdagradMomentum{.learning_rate = 1, .momentum = 0.9},
          sl::optim::Adam{.learning_rate = 1, .beta_1 = 0.9},
          sl::optim::FTRL{.learning_rate = 1},
          sl::optim::make("adam", {{"beta_1", 0.9}})};
}

std::vector<Tensor> embedding(const Tensor& t) {
  const auto table = std::make_shared<sl::TableConfig>(
      sl::TableConfig{.vocabulary_size = 8,
                      .dim = 2,
                      .combiner = sl::Combiner::Sqrtn,
                      .name = "t",
                      .initializer = {sl::Initializer::Kind::Normal, 0, 1},
                      .optimizer = sl::optim::SGD{},
                      .dtype = at::kFloat,
                      .frozen = false,
                      .padding_id = 0,
                      .hashed = false,
                      .dynamic = sl::DynamicConfig{.admit_after = 2, .capacity = 4},
                      .on_host = false,
                      .pretrained = t,
                      .placement = sl::Placement::Rows,
                      .rank = 0});
  const sl::FeatureConfigs features{
      {"x", {.table = table, .max_sequence_length = 0, .pooled = true, .ids_per_batch = 8}}};
  sl::Embedding module(features, sl::optim::Adam{});
  const sl::Bags bags = sl::Bags::from_lists({{1, 2}}, {{0.5, 2}}).to(at::kCPU);
  module->enqueue({{"x", sl::Bags(bags.ids, bags.offsets, bags.weights, bags.shape)}});
  module->set_learning_rate("t", 0.1);
  module->scale_learning_rates(0.5);
  module->set_frozen("t", module->is_sharded("t"));
  module->apply_gradients();
  module->zero_grad();
  module->load_parts(std::vector{module->state_part()});
  std::cout << module->plan() << module->bytes_sent().ids;
  return {module->dequeue().at("x"),
          module->forward({{"x", t}, {"y", sl::Bags::from_sparse(t)}}).at("x"),
          bags.lengths(),
          bags.pattern().crow(),
          module->table("t"),
          module->table_ids("t"),
          module->local_shard("t"),
          module->local_ids("t"),
          module->export_int8("t").codes,
          sl::clip_grad_norm_({module->variable()}, {module}, 1)};
}

}  // namespace release_0_1
