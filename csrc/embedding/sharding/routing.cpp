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

}  // namespace

Grouping group_by_owner(const at::Tensor& keys, const Layout& layout) {
  if (layout.placement == Placement::Replicated) {
    return {.counts = std::vector(layout.ranks, keys.numel())};
  }
  if (layout.placement == Placement::Whole) {
    return {.counts = all_on_one_rank(keys.numel(), layout)};
  }
  if (!keys.is_cpu()) {
    return group_by_owner_composed(keys, layout);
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

Grouping group_by_owner_composed(const at::Tensor& keys, const Layout& layout) {
  const at::Tensor owners = (keys * layout.ranks).floor_divide(layout.units);
  const at::Tensor order = owners.argsort(/*stable=*/true, 0);
  const at::Tensor counts = owners.bincount({}, layout.ranks).cpu();
  return {order, {span_of(counts).begin(), span_of(counts).end()}};
}

Route route(std::span<const Entries* const> features, const Layout& layout) {
  if (!layout.is_dynamic && !features.front()->rows.is_cpu()) {
    return route_composed(features, layout);
  }
  Route result = deduplicate(features, layout.is_dynamic);
  Grouping grouping = group_by_owner(result.keys, layout);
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

Route route_composed(std::span<const Entries* const> features, const Layout& layout) {
  // With one entry that is sure to be padding, padding sorts first and so gets position kNoRow.
  std::vector rows{at::full({1}, kNoRow, features.front()->rows.options())};
  std::vector<int64_t> sizes;
  for (const Entries* feature : features) {
    sizes.push_back(rows.emplace_back(feature->rows).numel());
  }
  const auto [sorted, inverse] =
      at::_unique(at::cat(rows), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor keys = sorted.slice(0, 1);
  return {keys,
          layout.placement == Placement::Whole ? all_on_one_rank(keys.numel(), layout)
                                               : group_by_owner_composed(keys, layout).counts,
          (inverse.slice(0, 1) + kNoRow).split_with_sizes(sizes)};
}

}  // namespace sparseloom
