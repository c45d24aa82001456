#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <sparseloom/sparseloom.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/cloneable.h>
#include <torch/serialize/archive.h>

#include <sstream>

namespace sparseloom {
namespace {

Embedding one_table(TableConfig table, const optim::Optimizer& optimizer = optim::SGD{1},
                    int64_t max_sequence_length = 0) {
  table.name = "t";
  const FeatureConfig feature{std::make_shared<TableConfig>(std::move(table)), max_sequence_length};
  return Embedding(FeatureConfigs{{"x", feature}}, optimizer);
}

void train(Embedding& embedding, const Bags& bags) {
  (embedding->forward({{"x", bags}}).at("x") + 1).square().sum().backward();
  embedding->apply_gradients();
}

Bags some_bags() {
  return Bags::from_lists({{0, 2, 2}, {}, {4}, {2, 5}}, {{1, 3, 0.5}, {}, {-2}, {1, 1}});
}

template <typename Body>
void expect_error(const Body& body, const std::string& part) {
  try {
    body();
    ADD_FAILURE() << "expected an error with: " << part;
  } catch (const c10::Error& error) {
    EXPECT_NE(error.msg().find(part), std::string::npos) << error.msg();
  }
}

/// Central differences of `loss` in each element of `values`, which it changes in place.
template <typename Loss>
at::Tensor finite_differences(const at::Tensor& values, const Loss& loss) {
  const at::NoGradGuard no_grad;
  constexpr double kStep = 1e-6;
  at::Tensor result = at::empty_like(values);
  for (int64_t i = 0; i < values.numel(); ++i) {
    double& value = values.data_ptr<double>()[i];
    const double original = std::exchange(value, value + kStep);
    const double above = loss().template item<double>();
    value = original - kStep;
    result.data_ptr<double>()[i] = (above - loss().template item<double>()) / (2 * kStep);
    value = original;
  }
  return result;
}

TEST(Embedding, GradientsMatchFiniteDifferences) {
  for (const Combiner combiner : {Combiner::Sum, Combiner::Mean, Combiner::Sqrtn}) {
    for (const bool trains_weights : {false, true}) {
      Embedding embedding =
          one_table({.vocabulary_size = 6, .dim = 5, .combiner = combiner, .dtype = at::kDouble});
      const Bags bags = some_bags();
      bags.weights.set_requires_grad(trains_weights);
      const auto loss = [&] { return embedding->forward({{"x", bags}}).at("x").sin().sum(); };
      const at::Tensor table = embedding->table("t");
      const at::Tensor expected = table - finite_differences(table, loss);
      loss().backward();
      if (trains_weights) {
        EXPECT_TRUE(bags.weights.grad().allclose(finite_differences(bags.weights, loss), 0, 1e-7));
      }
      embedding->apply_gradients();
      EXPECT_TRUE(table.allclose(expected, 0, 1e-7));
    }
  }
}

TEST(Embedding, ContinuesToTheSameBitsAfterSaving) {
  const TableConfig tables[] = {
      {.vocabulary_size = 6, .dim = 19},
      {.vocabulary_size = 3, .dim = 67, .dtype = at::kBFloat16, .hashed = true},
      {.dim = 9, .dtype = at::kHalf, .padding_id = 4, .dynamic = DynamicConfig{2, 2}}};
  for (const std::string& optimizer : optim::names()) {
    for (const TableConfig& table : tables) {
      Embedding original = one_table(table, optim::make(optimizer));
      Embedding resumed = one_table(table, optim::make(optimizer));
      train(original, some_bags());
      std::stringstream file;
      torch::serialize::OutputArchive output;
      original->save(output);
      output.save_to(file);
      torch::serialize::InputArchive input;
      input.load_from(file);
      resumed->load(input);

      for (const Bags& bags : {some_bags(), Bags::from_lists({{1, 1, 3}, {3}})}) {
        train(original, bags);
        resumed->enqueue({{"x", bags}});
        (resumed->dequeue().at("x") + 1).square().sum().backward();
        resumed->apply_gradients();
      }
      EXPECT_EQ(resumed->step_count("t"), 3);
      for (const auto& [name, tensor] : original->state()) {
        EXPECT_TRUE(tensor.equal(resumed->state().at(name))) << optimizer << " " << name;
      }
    }
  }
}

struct Model : torch::nn::Cloneable<Model> {
  void reset() override {
    embedding = register_module(
        "embedding", one_table({.dim = 3, .dynamic = DynamicConfig{}}, optim::Adagrad{}));
  }

  Embedding embedding = nullptr;
};

TEST(Embedding, ACloneTrainsAlikeAndApart) {
  Model model;
  model.reset();
  model.embedding->scale_learning_rates(100);
  train(model.embedding, some_bags());
  const at::Tensor before = model.embedding->table("t").clone();
  std::vector copies{Embedding(std::dynamic_pointer_cast<EmbeddingImpl>(model.embedding->clone())),
                     std::dynamic_pointer_cast<Model>(model.clone())->embedding};

  const Bags next = Bags::from_lists({{2, 7, 8, 9}});
  for (Embedding& copy : copies) {
    EXPECT_TRUE(copy->parameters().at(0).is_same(copy->variable()));
    train(copy, next);
  }
  EXPECT_TRUE(model.embedding->table("t").equal(before));
  train(model.embedding, next);
  for (const Embedding& copy : copies) {
    for (const auto& [name, tensor] : model.embedding->state()) {
      EXPECT_TRUE(tensor.equal(copy->state().at(name))) << name;
    }
  }
}

TEST(Embedding, TakesNestedTensors) {
  const Bags expected = some_bags();
  const auto nest = [](const at::Tensor& values) {
    return at::_nested_tensor_from_tensor_list(values.split({3, 0, 1, 2}));
  };
  const Bags found = Bags::from_nested(nest(expected.ids), nest(expected.weights));
  EXPECT_TRUE(found.ids.equal(expected.ids));
  EXPECT_TRUE(found.offsets.equal(expected.offsets));
  EXPECT_TRUE(found.weights.equal(expected.weights));
  expect_error([&] { Bags::from_nested(nest(expected.ids), at::ones({4, 2})); }, "as long as");
}

TEST(Embedding, SchedulesClippingAndModes) {
  Embedding embedding = one_table({.vocabulary_size = 3, .dim = 1, .pretrained = at::zeros({3, 1})},
                                  optim::SGD{.learning_rate = 4}, /*max_sequence_length=*/2);
  const Features batch{{"x", Bags::from_lists({{1, 1, 2}, {1}})}};
  const at::Tensor dense = at::ones({1}).requires_grad_();
  (embedding->forward(batch).at("x").sum() + 4 * dense).backward();
  EXPECT_FLOAT_EQ(clip_grad_norm_({dense, embedding->variable()}, {embedding}, 1).item<float>(), 5);
  embedding->scale_learning_rates(0.25);
  embedding->apply_gradients();
  EXPECT_TRUE(embedding->table("t").view(-1).allclose(at::tensor({0.0F, -0.6F, 0.0F})));

  embedding->eval();
  embedding->to(at::kDouble);
  const at::Tensor rows = embedding->forward(batch).at("x");
  EXPECT_FALSE(rows.requires_grad());
  EXPECT_EQ(rows.scalar_type(), at::kDouble);
}

TEST(Embedding, ADynamicTableGrowsAndEvicts) {
  Embedding embedding = one_table({.dim = 3, .dynamic = DynamicConfig{.capacity = 500}});
  for (int64_t first = 0; first < 2000; first += 100) {
    train(embedding, at::arange(first, first + 100, at::kLong) * -1'000'003);
  }
  const at::Tensor kept = std::get<0>(embedding->table_ids("t").sort(0, /*descending=*/true));
  EXPECT_TRUE(kept.equal(at::arange(1500, 2000, at::kLong) * -1'000'003));
}

TEST(Embedding, StartsOnTheMetaDeviceAsItWouldHaveElsewhere) {
  const auto make = [](at::Device device) {
    at::manual_seed(1);
    const auto table = std::make_shared<TableConfig>(TableConfig{6, 3, Combiner::Sum, "t"});
    return Embedding(FeatureConfigs{{"x", {table}}}, optim::Adagrad{},
                     EmbeddingOptions{.device = device});
  };
  Embedding plain = make(at::kCPU);
  Embedding moved = make(at::kMeta);
  Embedding loaded = make(at::kMeta);
  expect_error([&] { train(moved, some_bags()); }, "meta device");
  moved->to(at::kCPU);
  loaded->load_state(plain->state());
  for (Embedding* each : {&plain, &moved, &loaded}) {
    EXPECT_TRUE((*each)->parameters().at(0).is_same((*each)->variable()));
    train(*each, some_bags());
    EXPECT_TRUE((*each)->table("t").equal(plain->table("t")));
  }
}

TEST(Embedding, ABatchIsNeverLookedUpInAnothersPlace) {
  const TableConfig table{
      .vocabulary_size = 3, .dim = 1, .pretrained = at::arange(3.0).view({3, 1})};
  Embedding embedding = one_table(table);
  const auto batch = [](int64_t id) { return Features{{"x", at::full({}, id, at::kLong)}}; };
  embedding->enqueue(batch(1));
  expect_error([&] { embedding->enqueue(batch(2)); }, "the queue is full");
  const std::shared_ptr<PendingLookup> pending = embedding->prefetch(batch(2));
  expect_error([&] { one_table(table)->finish(*pending); }, "only the module that it came from");
  EXPECT_EQ(embedding->finish(*pending).at("x").item<float>(), 2);
  expect_error([&] { embedding->finish(*pending); }, "serves once");
  EXPECT_EQ(embedding->dequeue().at("x").item<float>(), 1);
}

TEST(Embedding, ClampsMergedRows) {
  Embedding embedding =
      one_table({.vocabulary_size = 2, .dim = 1, .pretrained = at::zeros({2, 1})});
  for (int pass = 0; pass < 2; ++pass) {
    embedding->forward({{"x", at::tensor({0, 0, 1}, at::kLong)}}).at("x").sum().backward();
  }
  embedding->clamp_gradients(-3, 3);
  embedding->apply_gradients();
  EXPECT_TRUE(embedding->table("t").view(-1).equal(at::tensor({-3.0F, -2.0F})));
}

TEST(Embedding, BadInputIsNamed) {
  Embedding embedding = one_table({.vocabulary_size = 5, .dim = 2});
  const at::Tensor before = embedding->table("t").clone();
  expect_error([&] { train(embedding, some_bags()); }, "[0, 5), but position 5 has 5");
  expect_error([&] { train(embedding, {at::arange(2), at::tensor({0, 9, 2})}); }, "not decrease");
  expect_error([&] { train(embedding, Bags::from_lists({{1}}, {{NAN}})); }, "not finite");
  expect_error([] { optim::make("adamw"); }, "must be one of sgd, adagrad");
  expect_error([] { one_table({1, 1}, optim::Adam{.beta_2 = 2}); }, "adam: beta_2 must be");
  EXPECT_TRUE(embedding->table("t").equal(before));
}

TEST(Activations, TheMailboxHoldsGradientsUntilItsVariableDies) {
  at::Tensor variable = at::zeros({1}).requires_grad_();
  const at::Tensor rows = at::randn({3, 2}, at::kDouble).requires_grad_();
  const auto loss = [&] { return tpu_embedding_activations(variable, rows, 1, 2).sin().sum(); };
  loss().backward();
  const at::Tensor expected = finite_differences(rows, loss);
  EXPECT_TRUE(rows.grad().allclose(expected, 0, 1e-8));
  EXPECT_TRUE(take_gradients(variable).at({1, 2}).allclose(expected, 0, 1e-8));
  EXPECT_TRUE(take_gradients(variable).empty());

  loss().backward();
  const c10::weak_intrusive_ptr<c10::StorageImpl> owner = variable.storage().getWeakStorageImpl();
  variable.reset();
  EXPECT_TRUE(owner.expired());
}

}  // namespace
}  // namespace sparseloom
