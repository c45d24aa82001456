#include "csrc/embedding/sharding/routing.h"

#include <ATen/Functions.h>

#include <numeric>

#include "csrc/core/launch.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {
namespace {

std::span<int64_t> span_of(const at::Tensor& vector) {
  return {vector.mutable_data_ptr<int64_t>(), static_cast<size_t>(vector.numel())};
}

std::vector<int64_t> all_on_one_rank(int64_t count, const Layout& layout) {
  std::vector<int64_t> counts(layout.ranks);
  counts[layout.rank] = count;
  return counts;
}

/// The distinct keys, without counts.
Route deduplicate(std::span<const Entries* const> features, bool is_dynamic) {
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> ids;
  std::vector<GradientSource> sources;
  std::vector<int64_t> sizes;
  for (const Entries* feature : features) {
    sources.push_back({Entries{rows.emplace_back(feature->rows.cpu())}.view()});
    ids.push_back(feature->ids);
    sizes.push_back(feature->rows.numel());
  }
  const int64_t entries = TableGradient{sources}.entries();
  TORCH_CHECK(entries < INT32_MAX,
              "Embedding: one batch must have fewer than 2^31 ids for a table");
  const at::Tensor all_ids = is_dynamic ? at::cat(ids) : at::Tensor();
  Groups groups;
  launch_on_cpu(GroupArgs{.sources = sources,
                          .groups = &groups,
                          .ids = static_cast<const int64_t*>(input_of(all_ids))});

  const at::Tensor keys = empty_output({groups.count}, at::kLong);
  const at::Tensor positions = empty_output({entries}, at::kLong);
  std::copy_n(groups.rows.get(), groups.count, keys.mutable_data_ptr<int64_t>());
  int64_t next_single = groups.repeated;
  std::transform(groups.group_of.get(), groups.group_of.get() + entries,
                 positions.mutable_data_ptr<int64_t>(),
                 [&](int32_t group) { return group == Groups::kAlone ? next_single++ : group; });
  return {.keys = keys, .positions = positions.split_with_sizes(sizes)};
}

Grouping group_on_host(const at::Tensor& keys, const Layout& layout) {
  if (layout.placement == Placement::Replicated) {
    return {.counts = std::vector(layout.ranks, keys.numel())};
  }
  if (layout.placement == Placement::Whole) {
    return {.counts = all_on_one_rank(keys.numel(), layout)};
  }
  Grouping result{.counts = std::vector<int64_t>(layout.ranks)};
  std::vector<int64_t> owners;
  owners.reserve(keys.numel());
  for (const int64_t key : span_of(keys)) {
    ++result.counts[owners.emplace_back(layout.owner_of(key))];
  }
  if (std::ranges::is_sorted(owners)) {
    return result;
  }
  result.order = empty_output(keys.sizes(), at::kLong);
  std::vector<int64_t> cursors(layout.ranks);
  std::exclusive_scan(result.counts.begin(), result.counts.end(), cursors.begin(), int64_t{0});
  const std::span<int64_t> order = span_of(result.order);
  for (int64_t i = 0; i < std::ssize(owners); ++i) {
    order[cursors[owners[i]]++] = i;
  }
  return result;
}

Route route_on_host(std::span<const Entries* const> features, const Layout& layout) {
  Route result = deduplicate(features, layout.is_dynamic);
  Grouping grouping = group_on_host(result.keys, layout);
  result.counts = std::move(grouping.counts);
  if (!grouping.order.defined()) {
    return result;
  }
  const at::Tensor unordered =
      std::exchange(result.keys, empty_output(result.keys.sizes(), at::kLong));
  const std::span<int64_t> before = span_of(unordered);
  const std::span<int64_t> after = span_of(result.keys);
  const std::span<int64_t> order = span_of(grouping.order);
  std::vector<int64_t> moved_to(order.size() + 1, kNoRow);
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    after[i] = before[order[i]];
    moved_to[order[i] - kNoRow] = i;
  }
  for (const at::Tensor& positions : result.positions) {
    for (int64_t& position : span_of(positions)) {
      position = moved_to[position - kNoRow];
    }
  }
  return result;
}

template <typename T>
std::vector<T> pick(std::span<const T> all, std::span<const size_t> positions) {
  std::vector<T> picked;
  std::ranges::transform(positions, std::back_inserter(picked), [&](size_t i) { return all[i]; });
  return picked;
}

}  // namespace

std::vector<Grouping> group_by_owner(std::span<const at::Tensor> keys,
                                     std::span<const Layout> layouts) {
  std::vector<Grouping> groupings(keys.size());
  std::vector<size_t> on_gpu;
  for (size_t table = 0; table < keys.size(); ++table) {
    if (!keys[table].defined()) {
      continue;
    }
    if (keys[table].is_cpu() || layouts[table].placement != Placement::Rows) {
      groupings[table] = group_on_host(keys[table], layouts[table]);
    } else {
      on_gpu.push_back(table);
    }
  }
  if (!on_gpu.empty()) {
    auto counts = count_by_owner_composed(pick(keys, on_gpu), pick(layouts, on_gpu));
    for (size_t i = 0; i < on_gpu.size(); ++i) {
      groupings[on_gpu[i]].counts = std::move(counts[i]);
    }
  }
  return groupings;
}

std::vector<std::vector<int64_t>> count_by_owner_composed(std::span<const at::Tensor> keys,
                                                          std::span<const Layout> layouts) {
  std::vector<at::Tensor> starts;
  for (size_t table = 0; table < keys.size(); ++table) {
    const auto [ranks, units] = std::pair(layouts[table].ranks, layouts[table].units);
    const at::Tensor firsts =
        at::arange(ranks - 1, ranks * (units + 1), units, keys[table].options())
            .floor_divide_(ranks);
    starts.push_back(at::searchsorted(keys[table], firsts));
  }
  std::vector<std::vector<int64_t>> counts;
  for (const at::Tensor& of_table : at::stack(starts).cpu().diff().unbind()) {
    counts.emplace_back(span_of(of_table).begin(), span_of(of_table).end());
  }
  return counts;
}

std::vector<Route> route(std::span<const TableFeatures> features, std::span<const Layout> layouts) {
  std::vector<Route> routes(features.size());
  std::vector<size_t> on_gpu;
  for (size_t table = 0; table < features.size(); ++table) {
    const Layout& layout = layouts[table];
    if (!layout.is_sharded() || features[table].empty()) {
      routes[table].counts.resize(layout.ranks);
    } else if (layout.is_dynamic || features[table].front()->rows.is_cpu()) {
      routes[table] = route_on_host(features[table], layout);
    } else {
      on_gpu.push_back(table);
    }
  }
  if (on_gpu.empty()) {
    return routes;
  }
  const std::vector<Layout> own_layouts = pick(layouts, on_gpu);
  std::vector<Route> found = route_composed(pick(features, on_gpu), own_layouts);
  std::vector<at::Tensor> keys(found.size());
  std::ranges::transform(found, keys.begin(), &Route::keys);
  for (size_t i = 0; Grouping& grouping : group_by_owner(keys, own_layouts)) {
    found[i].counts = std::move(grouping.counts);
    routes[on_gpu[i]] = std::move(found[i]);
    ++i;
  }
  return routes;
}

// All tables are sorted together. Each has a range of keys of its own, which starts with one for
// padding. That key is always there, so it is what comes just before position 0.
std::vector<Route> route_composed(std::span<const TableFeatures> features,
                                  std::span<const Layout> layouts) {
  const at::TensorOptions options = features.front().front()->rows.options();
  std::vector<at::Tensor> paddings;
  std::vector<at::Tensor> parts;
  std::vector<int64_t> bases{-kNoRow};
  for (size_t table = 0; table < features.size(); ++table) {
    paddings.push_back(at::full({1}, bases[table] + kNoRow, options));
    for (const Entries* feature : features[table]) {
      parts.push_back(feature->rows + bases[table]);
    }
    bases.push_back(bases[table] + layouts[table].units - kNoRow);
  }
  parts.push_back(at::cat(paddings));
  const auto [sorted, inverse] =
      at::_unique(at::cat(parts), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor starts = inverse.slice(0, -std::ssize(paddings)).cpu();

  std::vector<Route> routes(features.size());
  int64_t next = 0;
  for (size_t table = 0; table < features.size(); ++table) {
    const int64_t first = span_of(starts)[table] - kNoRow;
    const int64_t end = table + 1 < features.size() ? span_of(starts)[table + 1] : sorted.numel();
    routes[table].keys = sorted.slice(0, first, end) - bases[table];
    for (const Entries* feature : features[table]) {
      const int64_t count = feature->rows.numel();
      routes[table].positions.push_back(
          inverse.narrow(0, std::exchange(next, next + count), count) - first);
    }
  }
  return routes;
}

}  // namespace sparseloom
