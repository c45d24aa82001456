#include <algorithm>
#include <deque>
#include <numeric>

#include "compare.h"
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

/// Takes in `copies` of one feature together, and returns what was reported.
Fault take_in(ResolveArgs ids, const Feature& feature, size_t copies) {
  Fault fault;
  Integers expected(ids.entries);
  ids.rows = expected.data();
  ids.fault = &fault;
  reference(ids);
  const bool are_sound = fault.kind == Fault::Kind::None;
  fault = {};

  std::vector<Integers> rows(copies, Integers(ids.entries));
  std::vector<Integers> offsets(copies, Integers(feature.offsets.size()));
  Array weights(feature.weights.dtype(), ids.entries);
  const CheckOffsetsArgs given{
      {feature.offsets.data(), true}, feature.view().count, ids.entries, &fault};
  std::vector<IntakeJob> jobs;
  for (size_t i = 0; i < copies; ++i) {
    ids.rows = rows[i].data();
    jobs.push_back(
        {ids, given, offsets[i].data(), feature.weights.data(), weights.data(), weights.dtype()});
  }
  emulate(IntakeArgs{jobs});
  EXPECT_TRUE(!are_sound || rows == std::vector(copies, expected));
  EXPECT_EQ(offsets, std::vector(copies, feature.offsets));
  EXPECT_TRUE(are_close(weights, feature.weights));
  return fault;
}

TEST(Embedding, Intake) {
  for (const Dtype dtype : {Dtype::Int32, Dtype::Int64}) {
    for (const IdMode mode : {IdMode::Checked, IdMode::Hashed, IdMode::Dynamic}) {
      Integers given = random_rows(257);
      std::ranges::replace(given, -1, -2);
      Feature feature(given, Form::WeightedBags,
                      dtype == Dtype::Int32 ? Dtype::Float32 : Dtype::Float64, 1);
      Array ids = Array::of_indices(dtype, given);
      const ResolveArgs args{ids.indices(), 257, mode, kRows, true, -2};
      EXPECT_EQ(take_in(args, feature, mode == IdMode::Hashed ? 250 : 2).kind, Fault::Kind::None);

      feature.offsets[5] = 300;
      Fault fault = take_in(args, feature, 1);
      EXPECT_EQ(std::pair(fault.kind, fault.position), std::pair(Fault::Kind::Decreasing, 6L));
      feature.offsets[5] = feature.offsets[4];
      ids.set(100, kRows);
      ids.set(256, kRows);
      EXPECT_EQ(take_in(args, feature, 1).position, mode == IdMode::Checked ? 100 : 0);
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
          float probes[2] = {};
          job.out = expected.data();
          reference(CollectArgs{{&job, 1}, {Dtype::Float32, &probes[0]}});
          job.out = actual.data();
          emulate(CollectArgs{{&job, 1}, {Dtype::Float32, &probes[1]}});
          EXPECT_EQ(probes[0], probes[1]);
          return std::isinf(probes[1]);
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
    double probe = 0;
    emulate(CollectArgs{{&job, 1}, {Dtype::Float64, &probe}});
    EXPECT_EQ(std::isinf(probe), rows[bad] != kNoRow) << bad;
    upstream.set(bad * kDim + 2, 0);
    EXPECT_TRUE(are_close(out, upstream));
  }
}

TEST(Embedding, Rescale) {
  for (const double factor : {1.0, 0.25, -3.0, 8.0, double{NAN}}) {
    Array narrow = Array::random(Dtype::Float32, 700);
    Array wide = Array::random(Dtype::Float64, 3);
    const double before = wide[2];
    const RescaleJob jobs[] = {{narrow.dtype(), narrow.data(), narrow.size()},
                               {wide.dtype(), wide.data(), wide.size()}};
    double probe = factor * Probe::kUnit;
    expect_same(RescaleArgs{jobs, {Dtype::Float64, &probe}, /*most=*/2}, {{narrow}, {wide}});
    EXPECT_EQ(wide[2], before * (std::isnan(factor) ? 0 : std::min(factor, 2.0)));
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
  for (float gradient : {NAN, INFINITY}) {
    Fault fault;
    EmulatedContext context;
    run_cuda(RescaleArgs{{}, {Dtype::Float32, &gradient}, 1, &fault}, context);
    run_cuda(UpdateArgs{{&job, 1}, 1}, context);
    EXPECT_EQ(fault.kind, Fault::Kind::NotFinite);
    EXPECT_EQ(table.actual.step, table.expected.step);
    EXPECT_TRUE(are_close(table.actual.weights, table.expected.weights));
  }
  double finite = 1e300;
  expect_fault(Fault::Kind::None, RescaleArgs{{}, {Dtype::Float64, &finite}, 1});
}

}  // namespace
}  // namespace sparseloom::testing
