// What needs no process group. The tests with real ranks are in tests/python/sharding.
#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "csrc/embedding/sharding/channel.h"
#include "csrc/embedding/sharding/parts.h"
#include "csrc/embedding/sharding/routing.h"

namespace sparseloom {
namespace {

TableConfig config_of(int64_t rows, std::optional<DynamicConfig> dynamic = std::nullopt) {
  return checked_table({.vocabulary_size = rows, .dim = 3, .name = "t", .dynamic = dynamic},
                       optim::Adagrad{});
}

/// The rank of each key, by the counts of keys that are grouped by owner.
at::Tensor owners_by(const std::vector<int64_t>& counts) {
  return at::repeat_interleave(at::tensor(counts));
}

void expect_held(const at::Tensor& keys, const at::Tensor& owners, const Layout& layout) {
  ASSERT_EQ(keys.numel(), owners.numel());
  for (int64_t i = 0; i < keys.numel(); ++i) {
    const Shard shard = layout.shard_of(owners[i].item<int64_t>()).value_or(Shard{});
    EXPECT_GE(keys[i].item<int64_t>(), shard.first);
    EXPECT_LT(keys[i].item<int64_t>(), shard.end);
  }
}

// The composed twins are what a GPU runs.
TEST(Sharding, RoutesLeadEachEntryToItsOwner) {
  at::manual_seed(0);
  for (const int64_t rows : {2, 50}) {
    const Entries some{at::randint(kNoRow, rows, {100}, at::kLong)};
    const Entries unpadded{at::randint(rows, {7}, at::kLong)};
    const Entries none{at::empty({0}, at::kLong)};
    const std::vector<TableFeatures> features{{&some, &none, &unpadded}, {&none}, {&unpadded}};
    for (const Placement placement : {Placement::Rows, Placement::Whole}) {
      const std::vector layouts(
          3, Layout{.placement = placement, .rank = 1, .ranks = 3, .units = rows});
      const std::vector<Route> on_host = route(features, layouts);
      const std::vector<Route> twins = route_composed(features, layouts);
      for (size_t table = 0; table < features.size(); ++table) {
        expect_held(on_host[table].keys, owners_by(on_host[table].counts), layouts[table]);
        EXPECT_TRUE(twins[table].keys.equal(std::get<0>(on_host[table].keys.sort())));
        for (const Route& found : {on_host[table], twins[table]}) {
          EXPECT_EQ(std::get<0>(at::_unique(found.keys)).numel(), found.keys.numel());
          const at::Tensor padded = at::constant_pad_nd(found.keys, {1, 0}, kNoRow);
          for (size_t i = 0; i < features[table].size(); ++i) {
            EXPECT_TRUE(
                padded.index_select(0, found.positions[i] + 1).equal(features[table][i]->rows));
          }
        }
      }
    }
  }
}

TEST(Sharding, GroupingMatchesItsTwin) {
  for (const int64_t units : {1, 3, 49, 50}) {
    const at::Tensor keys = at::randperm(units, at::kLong).slice(0, 0, 30);
    const at::Tensor ascending = std::get<0>(keys.sort());
    const Layout layout{.placement = Placement::Rows, .ranks = 7, .units = units};
    const Grouping found = group_by_owner({&keys, 1}, {&layout, 1}).front();
    expect_held(found.order.defined() ? keys.index_select(0, found.order) : keys,
                owners_by(found.counts), layout);
    EXPECT_EQ(found.counts, count_by_owner_composed({&ascending, 1}, {&layout, 1}).front());
  }
}

TEST(Sharding, KeysThatAreGroupedAlreadyNeedNoOrder) {
  const Layout layout{.placement = Placement::Rows, .ranks = 3, .units = 30};
  const at::Tensor keys = at::tensor({9, 2, 29, 20, 25}, at::kLong);
  const Grouping found = group_by_owner({&keys, 1}, {&layout, 1}).front();
  EXPECT_FALSE(found.order.defined());
  EXPECT_EQ(found.counts, (std::vector<int64_t>{2, 0, 3}));
}

TEST(Sharding, AParcelGivesBackWhatWasDealtOut) {
  for (const std::vector<int64_t>& rows : Numbers{{3, 0, 70001}, {0, 5, 0}, {0, 0, 0}}) {
    const Parcel parcel(3, 2, at::kCPU, [&](int64_t rank, size_t index) {
      return Parcel::Section{{rows[rank], 3}, index == 0 ? at::kHalf : at::kDouble};
    });
    const at::Tensor source = at::randn({3, rows[0] + rows[1] + rows[2]}).t();
    parcel.fill(0, source);
    parcel.fill(1, source);
    EXPECT_TRUE(parcel.joined(0).equal(source.to(at::kHalf)));
    EXPECT_TRUE(parcel.joined(1).equal(source.to(at::kDouble)));
    EXPECT_TRUE(parcel.section(1, 1).equal(source.narrow(0, rows[0], rows[1]).to(at::kDouble)));
  }
}

// The meta device takes a GPU's path, with shapes but no values.
TEST(Sharding, AParcelOnAnotherDeviceJoinsItsSections) {
  const Parcel parcel(3, 1, at::kMeta, [](int64_t rank, size_t /*index*/) {
    return Parcel::Section{{2 * rank, 3}, at::kHalf};
  });
  parcel.fill(0, at::ones({6, 3}));
  const at::Tensor all = parcel.joined(0);
  EXPECT_TRUE(all.is_meta());
  EXPECT_EQ(all.scalar_type(), at::kHalf);
  EXPECT_EQ(all.sizes(), at::IntArrayRef({6, 3}));
}

TEST(Sharding, BucketsNeverChange) {
  EXPECT_EQ(bucket_of(0), 236);
  EXPECT_EQ(bucket_of(-1), 29);
}

TEST(Sharding, OneProcessLoadsThePartsOfThree) {
  const Layout layout{.placement = Placement::Rows, .ranks = 3, .units = 10};
  std::vector<NamedTensors> parts;
  for (const int64_t rank : {2, 0, 1}) {
    Table shard(config_of(10), /*seed=*/5, layout.shard_of(rank));
    shard.to(at::kCPU, std::nullopt);
    parts.push_back(state_of({&shard, 1}, /*with_replicas=*/false));
  }
  Embedding embedding(FeatureConfigs{{"x", {std::make_shared<TableConfig>(config_of(10))}}});
  const at::Tensor before = embedding->table("t").clone();

  const auto expect_refused = [&](const std::vector<NamedTensors>& given) {
    EXPECT_THROW(embedding->load_parts(given), c10::Error);
    EXPECT_TRUE(embedding->table("t").equal(before));
  };
  const auto with = [&](const std::string& name, const at::Tensor& value) {
    std::vector<NamedTensors> changed = parts;
    changed[0][name] = value;
    return changed;
  };
  expect_refused({});
  expect_refused({parts[0], parts[1]});
  expect_refused(with("t.step", at::ones({}, at::kLong)));
  expect_refused(with("t.range", at::tensor({6, 10, 10}, at::kLong)));
  expect_refused(with("t.range", at::tensor({8, 11, 10}, at::kLong)));
  expect_refused(with("t.range", at::tensor({7, 10}, at::kLong)));

  embedding->load_parts(parts, /*assign=*/true);
  Table whole(config_of(10), /*seed=*/5);
  whole.to(at::kCPU, std::nullopt);
  EXPECT_TRUE(embedding->table("t").equal(whole.weights()));
}

TEST(Sharding, SharesOfACapacityAddUp) {
  const Layout layout{.placement = Placement::Rows, .ranks = 7, .units = kBuckets};
  for (const int64_t capacity : {int64_t{1}, int64_t{1000}, INT64_MAX}) {
    int64_t total = 0;
    for (int64_t rank = 0; rank < layout.ranks; ++rank) {
      const Table shard(config_of(0, DynamicConfig{.capacity = capacity}), 0,
                        layout.shard_of(rank));
      total += shard.capacity().value_or(0);
    }
    EXPECT_EQ(total, capacity);
  }
}

}  // namespace
}  // namespace sparseloom
