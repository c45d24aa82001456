#include <algorithm>
#include <deque>
#include <numeric>

#include "csrc/embedding/lookup/lookup_kernel.h"
#include "csrc/embedding/update/collect_kernel.h"
#include "csrc/embedding/update/update_kernel.h"
#include "faults.h"

namespace sparseloom::testing {
namespace {

constexpr int64_t kRows = 50;
constexpr Combiner kCombiners[] = {Combiner::Sum, Combiner::Mean, Combiner::Sqrtn};

/// Below, at and above each width where a row takes more lanes or another pass.
const Integers kDims{1, 2, 3, 7, 8, 9, 32, 33, 64, 65, 128, 129, 260};

enum class Form { Gather, Bags, WeightedBags };

/// One feature: its entries, and a gradient for each of its bags.
struct Feature {
  Feature(Integers entries, Form form, Dtype dtype, int64_t dim)
      : rows(std::move(entries)),
        form(form),
        weights(Array::random(math_dtype(dtype), std::ssize(rows))),
        gradient(dtype, 0) {
    while (form != Form::Gather && offsets.back() < std::ssize(rows)) {
      offsets.push_back(std::min(offsets.back() + random_below(6), std::ssize(rows)));
    }
    for (int64_t i = 0; i < weights.size(); ++i) {
      weights.set(i, weights[i] / 2 + 1);
    }
    gradient = Array::random(math_dtype(dtype), view().count * dim);
  }

  BagsView view() const {
    const bool is_gather = form == Form::Gather;
    return {rows.data(), is_gather ? nullptr : offsets.data(),
            form == Form::WeightedBags ? weights.data() : nullptr,
            is_gather ? std::ssize(rows) : std::ssize(offsets) - 1, std::ssize(rows)};
  }

  Integers rows;
  Form form;
  Integers offsets{0};
  Array weights;
  Array gradient;
};

/// Includes padding and unknown rows.
Integers random_rows(int64_t count) {
  Integers rows(count);
  std::ranges::generate(rows, [] { return random_below(kRows + 2) - 2; });
  return rows;
}

TEST(Embedding, Resolve) {
  for (const Dtype dtype : {Dtype::Int32, Dtype::Int64}) {
    for (const IdMode mode : {IdMode::Checked, IdMode::Hashed, IdMode::Dynamic}) {
      Integers given = random_rows(257);
      std::ranges::replace(given, -1, -2);
      Array ids = Array::of_indices(dtype, given);
      Integers actual(257);
      Integers expected(257);
      Fault fault;
      ResolveArgs args{ids.indices(), 257, mode, kRows, true, -2, expected.data(), &fault};
      reference(args);
      args.rows = actual.data();
      emulate(args);
      EXPECT_EQ(actual, expected);
      ids.set(256, kRows);
      expect_fault(mode == IdMode::Checked ? Fault::Kind::OutOfRange : Fault::Kind::None, args);
    }
  }
}

TEST(Embedding, LookupOfManyTablesInOneLaunch) {
  std::deque<Feature> features;
  std::deque<Array> tables;
  std::deque<Array> actual;
  std::deque<Array> expected;
  std::vector<LookupJob> jobs;
  for (const Dtype dtype : kFloatingDtypes) {
    for (const int64_t dim : kDims) {
      for (const Form form : {Form::Gather, Form::Bags, Form::WeightedBags}) {
        const int64_t entries = jobs.size() % 10 == 0 ? 0 : 40 + random_below(4);
        const BagsView bags = features.emplace_back(random_rows(entries), form, dtype, dim).view();
        tables.push_back(Array::random(dtype, kRows * dim));
        actual.emplace_back(math_dtype(dtype), bags.count * dim);
        jobs.push_back({bags, kCombiners[random_below(3)], dtype, tables.back().data(), kRows, dim,
                        expected.emplace_back(math_dtype(dtype), bags.count * dim).data()});
      }
    }
  }
  reference(LookupArgs{jobs});
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].out = actual[i].data();
  }
  emulate(LookupArgs{jobs});
  for (size_t i = 0; i < jobs.size(); ++i) {
    EXPECT_TRUE(are_close(actual[i], expected[i], 4)) << "job " << i;
  }
}

TEST(Embedding, CollectFlagsOnlyGradientsThatReachARow) {
  for (const Dtype dtype : {Dtype::Float32, Dtype::Float64}) {
    for (const Combiner combiner : kCombiners) {
      for (const int64_t dim : {1, 9, 70}) {
        Feature feature({kNoRow, 3, 4, kNoRow, 3}, Form::WeightedBags, dtype, dim);
        feature.offsets = {0, 1, 1, 5};
        Array upstream = Array::random(dtype, 3 * (dim + 2));
        Array actual(dtype, 3 * dim);
        Array expected(dtype, 3 * dim);
        const auto overflows = [&] {
          CollectJob job{feature.view(), combiner, dtype, upstream.data(), dim + 2, dim, 0.125};
          bool flags[2] = {};
          job.out = expected.data();
          reference(CollectArgs{{&job, 1}, &flags[0]});
          job.out = actual.data();
          emulate(CollectArgs{{&job, 1}, &flags[1]});
          EXPECT_EQ(flags[0], flags[1]);
          return flags[1];
        };
        upstream.set(0, NAN);
        EXPECT_FALSE(overflows());
        for (int64_t i = 0; i < 2 * dim; ++i) {
          EXPECT_TRUE(std::isfinite(actual[i]));
          actual.set(i, 0);  // No row reads the first two bags.
        }
        EXPECT_TRUE(are_close(actual, expected));
        upstream.set(2 * (dim + 2) + dim - 1, INFINITY);
        EXPECT_TRUE(overflows());
        upstream = Array::random(dtype, upstream.size());
        feature.weights.set(2, NAN);
        EXPECT_TRUE(overflows());
      }
    }
  }
}

TEST(Embedding, CollectTellsSingleIdsApart) {
  constexpr int64_t kDim = 5;
  const Integers rows = {3, kNoRow, 4, 3, kNoRow, 2, 1};
  const Feature feature(rows, Form::Gather, Dtype::Float32, kDim);
  for (int64_t bad = 0; bad < std::ssize(rows); ++bad) {
    Array upstream = Array::random(Dtype::Float32, std::ssize(rows) * kDim);
    upstream.set(bad * kDim + 2, INFINITY);
    Array out(Dtype::Float32, upstream.size());
    const CollectJob job{feature.view(), Combiner::Mean, Dtype::Float32, upstream.data(),
                         kDim,           kDim,           0.125,          out.data()};
    bool overflow = false;
    emulate(CollectArgs{{&job, 1}, &overflow});
    EXPECT_EQ(overflow, rows[bad] != kNoRow) << bad;
    upstream.set(bad * kDim + 2, 0);
    EXPECT_TRUE(are_close(out, upstream));
  }
}

/// What an update changes.
struct Stored {
  Array weights;
  std::vector<Array> slots;
  int64_t step = 3;
};

/// A table with the gradients of two features.
struct Table {
  Table(optim::Optimizer chosen, Dtype dtype, int64_t dim, Integers rows)
      : optimizer(chosen),
        dim(dim),
        features{{std::move(rows), Form::WeightedBags, dtype, dim},
                 {random_rows(9), Form::Gather, dtype, dim}},
        expected{Array::random(dtype, kRows * dim)},
        actual(expected) {
    const bool is_rowwise = std::holds_alternative<optim::RowwiseAdagrad>(optimizer);
    for (int slot = 0; slot < optim::kMaxSlots; ++slot) {
      Array values = Array::random(math_dtype(dtype), kRows * (is_rowwise ? 1 : dim));
      for (int64_t i = 0; i < values.size(); ++i) {
        values.set(i, values[i] / 2 + 1);
      }
      expected.slots.push_back(values);
    }
    actual = expected;
    for (const Feature& feature : features) {
      sources.push_back({feature.view(), feature.gradient.data()});
    }
  }

  TableGradient gradient() const { return {sources, kRows, dim}; }
  UpdateJob job(Stored& stored) const {
    return {gradient(),
            {stored.weights.dtype(),
             stored.weights.data(),
             {stored.slots[0].data(), stored.slots[1].data()},
             &rate,
             &stored.step,
             /*seed=*/7},
            &optimizer};
  }

  optim::Optimizer optimizer;
  int64_t dim;
  double rate = 0.25;
  std::vector<Feature> features;
  std::vector<GradientSource> sources;
  Stored expected;
  Stored actual;
};

void expect_same_update(std::deque<Table>& tables, double magnitude) {
  std::vector<UpdateJob> on_cpu;
  std::vector<UpdateJob> on_gpu;
  for (Table& table : tables) {
    on_cpu.push_back(table.job(table.expected));
    on_gpu.push_back(table.job(table.actual));
  }
  reference(UpdateArgs{on_cpu, 1});
  emulate(UpdateArgs{on_gpu, 1});
  for (const Table& table : tables) {
    SCOPED_TRACE(::testing::Message()
                 << "optimizer " << table.optimizer.index() << ", dim " << table.dim);
    EXPECT_EQ(table.actual.step, 4);
    const bool is_narrow = table.actual.weights.dtype() != table.actual.slots[0].dtype();
    EXPECT_TRUE(
        are_close(table.actual.weights, table.expected.weights, is_narrow ? 0.01 : magnitude));
    for (int slot = 0; slot < optim::kMaxSlots; ++slot) {
      EXPECT_TRUE(are_close(table.actual.slots[slot], table.expected.slots[slot], magnitude));
    }
  }
}

TEST(Embedding, UpdateWithEveryOptimizerAndDtype) {
  const optim::Common common{
      .clipvalue = {-1, 2}, .l2 = 0.1, .weight_decay_factor = 0.1, .clip_weight_max = 0.9};
  const optim::Optimizer optimizers[] = {
      optim::SGD{.common = common},
      optim::Adagrad{},
      optim::RowwiseAdagrad{.common = common},
      optim::AdagradMomentum{.momentum = 0.5, .use_nesterov = true, .exponent = 3},
      optim::Adam{},
      optim::FTRL{.l1_regularization_strength = 0.1}};
  static_assert(std::size(optimizers) == std::variant_size_v<optim::Optimizer>);
  std::deque<Table> tables;
  for (const optim::Optimizer& optimizer : optimizers) {
    for (const Dtype dtype : kFloatingDtypes) {
      tables.emplace_back(optimizer, dtype, 1 + random_below(40), random_rows(60));
    }
  }
  expect_same_update(tables, 16);
}

TEST(Embedding, UpdateAtEveryWidth) {
  for (const int64_t dim : kDims) {
    std::deque<Table> tables;
    tables.emplace_back(optim::Adagrad{}, Dtype::Float32, dim, random_rows(40));
    tables.emplace_back(optim::RowwiseAdagrad{}, Dtype::Float32, dim, random_rows(40));
    tables.emplace_back(optim::RowwiseAdagrad{}, Dtype::Float32, 1, Integers{});
    expect_same_update(tables, 16);
  }
}

TEST(Embedding, FrequentRowsAreSummedInStretches) {
  for (const int64_t length : {31, 32, 33, 63, 64, 65, 1023, 1024, 1025, 2100}) {
    Integers rows(2 * length, 0);
    std::fill_n(rows.begin(), length, 1);
    std::deque<Table> tables;
    tables.emplace_back(optim::SGD{}, Dtype::Float64, 3, rows);
    tables.emplace_back(optim::SGD{}, Dtype::Float64, length < 100 ? 130 : 2, random_rows(5));
    tables.emplace_back(optim::SGD{}, Dtype::Float32, 3, rows);
    expect_same_update(tables, static_cast<double>(length));
  }
}

TEST(Embedding, Merge) {
  for (const Dtype dtype : {Dtype::Float32, Dtype::Float64}) {
    for (const int64_t dim : {1, 20, 129}) {
      Integers entries = random_rows(120);
      std::fill_n(entries.begin(), 70, 5);
      const Table table(optim::SGD{}, dtype, dim, entries);
      // The devices list the rows in different orders, so the sums are compared as whole tables.
      const auto dense = [&](void (*run)(const RowSumsArgs&)) {
        Integers rows(kRows);
        Array sums(dtype, kRows * dim);
        int64_t count = -1;
        run({table.gradient(), dtype, kRows, rows.data(), sums.data(), &count});
        Array result(dtype, kRows * dim);
        for (int64_t i = 0; i < result.size(); ++i) {
          result.set(i, count);
        }
        for (int64_t i = 0; i < count * dim; ++i) {
          result.set(rows[i / dim] * dim + i % dim, sums[i]);
        }
        return result;
      };
      EXPECT_TRUE(are_close(dense(emulate), dense(reference), 70));
    }
  }
}

TEST(Embedding, AFaultBlocksTheUpdate) {
  Table table(optim::Adam{}, Dtype::Float32, 4, random_rows(20));
  const UpdateJob job = table.job(table.actual);
  for (const float gradient : {NAN, INFINITY}) {
    Fault fault;
    EmulatedContext context;
    run_cuda(CheckFiniteArgs{Dtype::Float32, &gradient, &fault}, context);
    run_cuda(UpdateArgs{{&job, 1}, 1}, context);
    EXPECT_EQ(fault.kind, Fault::Kind::NotFinite);
    EXPECT_EQ(table.actual.step, table.expected.step);
    EXPECT_TRUE(are_close(table.actual.weights, table.expected.weights));
  }
  const double finite = 1e300;
  expect_fault(Fault::Kind::None, CheckFiniteArgs{Dtype::Float64, &finite});
}

}  // namespace
}  // namespace sparseloom::testing
