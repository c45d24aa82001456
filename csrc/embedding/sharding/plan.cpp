#include "csrc/embedding/sharding/plan.h"

#include <ATen/OpMathType.h>
#include <sparseloom/detail/format.h>

#include <iomanip>
#include <numeric>
#include <sstream>

namespace sparseloom {
namespace {

/// A replica spares its lookups the journey, but sends each gradient to every rank. So a table is
/// replicated only if both it and what a rank sends for it in a step are small.
constexpr double kReplicaBytes = 1 << 20;
constexpr double kReplicaBytesSent = 1 << 18;
/// A table stays whole if it is at most this much of a rank's fair share, in memory and in traffic.
constexpr double kWholeShare = 1.0 / 8;

struct Cost {
  double memory = 0;   // with the slots
  double traffic = 0;  // of one rank's gradients in a step, if ids repeat only when they must
};

Cost cost_of(const TableConfig& table, double lookups) {
  const auto dim = static_cast<double>(table.dim);
  const auto math_bytes = static_cast<double>(c10::elementSize(at::toOpMathType(table.dtype)));
  const double slot_elements = std::visit(
      [&]<typename Optimizer>(const Optimizer& /*chosen*/) {
        return table.frozen ? 0 : Optimizer::kSlots * (optim::kIsRowwise<Optimizer> ? 1 : dim);
      },
      *table.optimizer);
  const auto rows =
      static_cast<double>(table.dynamic ? table.dynamic->capacity.value_or(table.vocabulary_size)
                                        : table.vocabulary_size);
  const double distinct = table.dynamic ? lookups : std::min(lookups, rows);
  return {rows * (dim * static_cast<double>(c10::elementSize(table.dtype)) +
                  slot_elements * math_bytes),
          distinct * (sizeof(int64_t) + dim * math_bytes)};
}

/// Auto where the choice depends on the other tables.
Placement first_choice(const TableConfig& table, const Cost& cost, int64_t ranks) {
  if (table.rank) {
    TORCH_CHECK(table.placement == Placement::Auto || table.placement == Placement::Whole,
                "table \"", table.name, "\": only a whole table can be given a rank");
    TORCH_CHECK(*table.rank >= 0 && *table.rank < ranks, "table \"", table.name,
                "\": its rank must be in the range [0, ", ranks, "), but is ", *table.rank);
    return Placement::Whole;
  }
  if (table.placement != Placement::Auto) {
    return table.placement;
  }
  if (ranks == 1) {
    return Placement::Replicated;
  }
  if (table.dynamic) {
    // A smaller capacity could leave a rank with ids, but no rows for them.
    return table.dynamic->capacity.value_or(kBuckets) < kBuckets ? Placement::Whole
                                                                 : Placement::Rows;
  }
  const bool is_small = cost.memory <= kReplicaBytes &&
                        cost.traffic * static_cast<double>(ranks - 1) <= kReplicaBytesSent;
  return is_small ? Placement::Replicated : Placement::Auto;
}

/// Gives each whole table, from the heaviest down, to the rank that has the least so far.
void assign_ranks(std::span<const TableConfig> tables, std::span<const double> weights,
                  std::span<Layout> layouts, int64_t ranks) {
  std::vector<size_t> order(tables.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t i) {
    return std::pair(tables[i].rank.has_value(), weights[i]);
  });
  std::vector<double> loads(ranks);
  for (const size_t i : order) {
    if (layouts[i].placement == Placement::Whole) {
      layouts[i].rank = tables[i].rank.value_or(std::ranges::min_element(loads) - loads.begin());
      loads[layouts[i].rank] += weights[i];
    }
  }
}

std::string describe(const Layout& layout) {
  if (layout.placement == Placement::Rows) {
    return layout.is_dynamic ? "split by hash" : "split by rows";
  }
  return layout.is_sharded() ? c10::str("whole on rank ", layout.rank) : "replicated";
}

std::string describe(std::span<const TableConfig> tables, std::span<const Cost> costs,
                     std::span<const Layout> layouts, int64_t ranks) {
  size_t width = 5;
  for (const TableConfig& table : tables) {
    width = std::max(width, table.name.size());
  }
  std::ostringstream text;
  const auto line = [&](const auto& name, const auto& rows, const auto& dim, const auto& memory,
                        const auto& placement) {
    text << "  " << std::left << std::setw(static_cast<int>(width)) << name << std::right
         << std::setw(13) << rows << std::setw(6) << dim << std::setw(10) << memory << "  "
         << placement << '\n';
  };
  text << "Embedding tables on " << ranks << (ranks == 1 ? " rank\n" : " ranks\n");
  line("table", "rows", "dim", "memory", "placement");
  std::vector<double> memory(ranks);
  for (size_t i = 0; i < tables.size(); ++i) {
    const TableConfig& table = tables[i];
    const bool is_unbounded = table.dynamic && !table.dynamic->capacity;
    line(table.name, table.dynamic ? "dynamic" : std::to_string(table.vocabulary_size), table.dim,
         is_unbounded ? "grows" : format_bytes(costs[i].memory), describe(layouts[i]));
    for (int64_t rank = 0; rank < ranks && !is_unbounded; ++rank) {
      const Shard shard = layouts[i].shard_of(rank).value_or(Shard{0, 1, 1});
      memory[rank] +=
          costs[i].memory * static_cast<double>(shard.size()) / static_cast<double>(shard.total);
    }
  }
  text << "  The fullest rank holds " << format_bytes(std::ranges::max(memory))
       << ", with the optimizers' slots.";
  return text.str();
}

}  // namespace

std::optional<Shard> Layout::shard_of(int64_t holder) const {
  if (placement == Placement::Rows) {
    return Shard{ceil_div(holder * units, ranks), ceil_div((holder + 1) * units, ranks), units};
  }
  return is_sharded() ? std::optional(Shard{0, holder == rank ? units : 0, units}) : std::nullopt;
}

Plan make_plan(std::span<const TableConfig> tables, std::span<const double> lookups,
               int64_t ranks) {
  std::vector<Cost> costs;
  std::vector<Layout> layouts;
  Cost sharded{1, 1};  // A byte each, so that every share is defined.
  for (size_t i = 0; i < tables.size(); ++i) {
    const Cost& cost = costs.emplace_back(cost_of(tables[i], lookups[i]));
    layouts.push_back({.placement = first_choice(tables[i], cost, ranks),
                       .ranks = ranks,
                       .units = units_of(tables[i]),
                       .is_dynamic = tables[i].dynamic.has_value()});
    if (layouts.back().is_sharded()) {
      sharded.memory += cost.memory;
      sharded.traffic += cost.traffic;
    }
  }
  std::vector<double> weights;
  for (size_t i = 0; i < tables.size(); ++i) {
    const double memory = costs[i].memory / sharded.memory;
    const double traffic = costs[i].traffic / sharded.traffic;
    weights.push_back(memory + traffic);
    if (layouts[i].placement == Placement::Auto) {
      const bool is_light = std::max(memory, traffic) * static_cast<double>(ranks) <= kWholeShare;
      layouts[i].placement = is_light ? Placement::Whole : Placement::Rows;
    }
  }
  assign_ranks(tables, weights, layouts, ranks);
  return {layouts, describe(tables, costs, layouts, ranks)};
}

}  // namespace sparseloom
