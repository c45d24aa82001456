#include "csrc/embedding/sharding/parts.h"

#include <ATen/Functions.h>

#include "csrc/embedding/sharding/plan.h"

namespace sparseloom {
namespace {

using State = Table::State;

constexpr int64_t kStateVersion = 1;

/// One table's share of a part.
struct Part {
  State state;
  Shard shard;
};

NamedTensors blank_part() { return {{"version", at::full({}, kStateVersion, at::kLong)}}; }

void add_table(NamedTensors& part, const Table& table, const State& state,
               const std::optional<Shard>& shard) {
  const std::string prefix = table.config().name + ".";
  for (const auto& [name, tensor] : state) {
    part[prefix + name] = tensor;
  }
  if (shard) {
    part[prefix + "range"] = at::tensor({shard->first, shard->end, shard->total}, at::kLong);
  }
}

at::Tensor take(NamedTensors& part, const std::string& name) {
  const auto node = part.extract(name);
  TORCH_CHECK(node && node.mapped().defined(), "Embedding: the state lacks \"", name, "\"");
  return node.mapped();
}

Part take_table(NamedTensors& part, const Table& table) {
  const std::string prefix = table.config().name + ".";
  const int64_t total = units_of(table.config());
  Part result{.shard = {0, total, total}};
  if (part.contains(prefix + "range")) {
    const at::Tensor range = take(part, prefix + "range");
    TORCH_CHECK(range.scalar_type() == at::kLong && range.sizes().equals({3}), prefix,
                "range must be three int64 numbers");
    const auto number = [&](int64_t i) { return range[i].item<int64_t>(); };
    const auto [first, end, stored] = result.shard = {number(0), number(1), number(2)};
    TORCH_CHECK(stored == total && 0 <= first && first <= end && end <= total, prefix,
                "range must lie in a table of ", total, ", but is [", first, ", ", end, ") of ",
                stored);
  }
  for (const std::string& name : table.state_names()) {
    result.state[name] = take(part, prefix + name);
  }
  table.check_state(result.state, result.shard.size());
  return result;
}

bool is_scalar(const std::string& name) { return name == "step" || name == "seed"; }
bool is_about_sightings(const std::string& name) {
  return name == "sighted_ids" || name == "sightings";
}

/// Copies some rows and sightings of a dynamic table. An undefined index keeps them all.
State select(State state, const at::Tensor& rows, const at::Tensor& sightings) {
  for (auto& [name, tensor] : state) {
    const at::Tensor& index = is_about_sightings(name) ? sightings : rows;
    if (!is_scalar(name) && index.defined()) {
      tensor = tensor.index_select(0, index.to(tensor.device()));
    }
  }
  return state;
}

at::Tensor buckets_of(const at::Tensor& ids) {
  at::Tensor buckets = at::empty({ids.numel()}, at::kLong).copy_(ids);
  const std::span values(buckets.mutable_data_ptr<int64_t>(), ids.numel());
  std::ranges::transform(values, values.begin(), bucket_of);
  return buckets;
}

/// The rows or buckets of a part from `first` up to `end`.
State cut(const Part& part, int64_t first, int64_t end, bool is_dynamic) {
  State state = part.state;
  if (end - first == part.shard.size()) {
    return state;
  }
  if (is_dynamic) {
    const auto inside = [&](const std::string& name) {
      const at::Tensor buckets = buckets_of(state.at(name));
      return ((buckets >= first) & (buckets < end)).nonzero().squeeze(1);
    };
    return select(state, inside("ids"), inside("sighted_ids"));
  }
  for (auto& [name, tensor] : state) {
    tensor = is_scalar(name) ? tensor : tensor.narrow(0, first - part.shard.first, end - first);
  }
  return state;
}

/// Hashes do not spread evenly, so another plan can give a rank more than its share of a capacity.
void evict_excess(const Table& table, std::vector<State>& pieces) {
  std::vector<at::Tensor> last_used;
  std::vector<int64_t> sizes;
  last_used.reserve(pieces.size());
  sizes.reserve(pieces.size());
  for (const State& piece : pieces) {
    sizes.push_back(last_used.emplace_back(piece.at("last_used").cpu()).numel());
  }
  const at::Tensor all = at::cat(last_used);
  const int64_t excess = all.numel() - table.capacity().value_or(all.numel());
  if (excess <= 0) {
    return;
  }
  TORCH_WARN("Embedding: this rank's share of the capacity of \"", table.config().name, "\" is ",
             *table.capacity(), " rows, so loading evicts the ", excess, " least recently used.");
  const at::Tensor oldest = all.argsort(/*stable=*/true, 0).narrow(0, 0, excess);
  const std::vector<at::Tensor> kept =
      at::ones_like(all, at::kBool).index_fill_(0, oldest, false).split_with_sizes(sizes);
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = select(pieces[i], kept[i].nonzero().squeeze(1), {});
  }
}

/// The pieces that make up what the table holds on this rank, in order.
std::vector<State> pieces_for(const Table& table, std::vector<Part> parts) {
  const TableConfig& config = table.config();
  const bool is_dynamic = config.dynamic.has_value();
  for (const Part& part : parts) {
    for (const char* name : {"step", "seed"}) {
      TORCH_CHECK(part.state.at(name).item<int64_t>() == parts[0].state.at(name).item<int64_t>(),
                  "Embedding: the parts differ in ", config.name, ".", name,
                  ", so they are not from one checkpoint");
    }
  }
  const Shard wanted = table.shard().value_or(Shard{0, units_of(config), units_of(config)});
  if (wanted.size() == 0) {
    return {cut(parts[0], parts[0].shard.first, parts[0].shard.first, is_dynamic)};
  }
  std::ranges::stable_sort(parts, {}, [](const Part& part) { return part.shard.first; });
  std::vector<State> pieces;
  int64_t next = wanted.first;
  for (const Part& part : parts) {
    if (const int64_t end = std::min(part.shard.end, wanted.end);
        part.shard.first <= next && next < end) {
      pieces.push_back(cut(part, std::exchange(next, end), end, is_dynamic));
    }
  }
  TORCH_CHECK(next == wanted.end, "Embedding: the state lacks ", is_dynamic ? "bucket " : "row ",
              next, " of table \"", config.name, "\"; it is one rank's part, or a part is missing");
  if (is_dynamic && wanted.size() < wanted.total) {
    evict_excess(table, pieces);
  }
  return pieces;
}

}  // namespace

NamedTensors state_of(std::span<const Table> tables, bool with_replicas) {
  NamedTensors state = blank_part();
  for (const Table& table : tables) {
    if (table.shard() || with_replicas) {
      add_table(state, table, table.state(), table.shard());
    }
  }
  return state;
}

std::vector<NamedTensors> bucket_parts_of(const Table& table) {
  TORCH_CHECK(table.config().dynamic, "table \"", table.config().name,
              "\" is not dynamic, so it has no buckets");
  const State state = table.state();
  const auto by_bucket = [&](const std::string& name) {
    const at::Tensor buckets = buckets_of(state.at(name));
    const at::Tensor ends = buckets.bincount({}, kBuckets).cumsum(0);
    return buckets.argsort(/*stable=*/true, 0).tensor_split(ends);
  };
  const std::vector<at::Tensor> rows = by_bucket("ids");
  const std::vector<at::Tensor> sightings = by_bucket("sighted_ids");
  const Shard held = table.shard().value_or(Shard{0, kBuckets, kBuckets});
  std::vector<NamedTensors> parts;
  for (int64_t bucket = held.first; bucket < held.end; ++bucket) {
    add_table(parts.emplace_back(blank_part()), table,
              select(state, rows[bucket], sightings[bucket]), Shard{bucket, bucket + 1, kBuckets});
  }
  return parts;
}

std::function<void()> prepare_load(std::span<Table> tables, std::span<const NamedTensors> parts,
                                   bool assign) {
  std::vector<NamedTensors> unused(parts.begin(), parts.end());
  for (NamedTensors& part : unused) {
    const auto version = take(part, "version").item<int64_t>();
    TORCH_CHECK(version == kStateVersion, "Embedding: the state has version ", version,
                ", but this build reads version ", kStateVersion);
  }
  std::vector<std::function<void()>> loads;
  for (Table& table : tables) {
    const std::string weight = table.config().name + ".weight";
    std::vector<Part> own;
    for (NamedTensors& part : unused) {
      if (part.contains(weight)) {
        own.push_back(take_table(part, table));
      }
    }
    TORCH_CHECK(!own.empty(), "Embedding: the state lacks \"", weight, "\"");
    loads.push_back(table.prepare_load(pieces_for(table, std::move(own)), assign));
  }
  for (const NamedTensors& part : unused) {
    TORCH_CHECK(part.empty(), "Embedding: the state has \"", part.begin()->first,
                "\", which no table uses");
  }
  return [loads = std::move(loads)] {
    for (const auto& load : loads) {
      load();
    }
  };
}

}  // namespace sparseloom
