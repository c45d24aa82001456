// How the ranks come to agree: on the tables at the start, and on each call before its data.
#include "csrc/embedding/sharding/shards.h"

#include <ATen/Functions.h>

#include <bit>

namespace sparseloom {
namespace {

/// Of all that must be equal for the ranks to be training the same tables.
int64_t fingerprint(std::span<const TableConfig> tables, const Plan& plan) {
  uint64_t hash = 0;
  const auto add = [&](const auto&... values) {
    for (const char letter : c10::str(c10::str(values, ' ')...)) {
      hash = random_bits(hash, static_cast<unsigned char>(letter));
    }
  };
  add(plan.text);
  for (const TableConfig& table : tables) {
    const DynamicConfig dynamic = table.dynamic.value_or(DynamicConfig{});
    add(table.dtype, table.frozen, table.hashed, table.padding_id.has_value(),
        table.padding_id.value_or(0), dynamic.admit_after, dynamic.capacity.value_or(0),
        static_cast<int>(table.combiner), table.pretrained.defined(),
        static_cast<int>(table.initializer.kind), table.initializer.mean,
        table.initializer.scale.value_or(-1), optim::name_of(*table.optimizer));
    for (const auto& [name, value] : optim::arguments_of(*table.optimizer)) {
      if (const auto* range = std::get_if<optim::Interval>(&value)) {
        add(range->low, range->high);
      } else {
        add(std::holds_alternative<bool>(value) ? std::get<bool>(value) : std::get<double>(value));
      }
    }
  }
  return static_cast<int64_t>(hash);
}

}  // namespace

Shards::Shards(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
               std::span<const TableConfig> configs, std::span<const double> lookups)
    : channel_(group), plan_(make_plan(configs, lookups, channel_.ranks())) {
  const Numbers prints =
      channel_.exchange(Numbers(channel_.ranks(), {fingerprint(configs, plan_)}), sent_.control);
  for (int64_t other = 1; other < channel_.ranks(); ++other) {
    TORCH_CHECK(prints[other] == prints[0], "Embedding: every rank must configure the same tables ",
                "and optimizers in the same order, but rank ", other, " differs from rank 0");
  }
}

Shards::Shards(const Shards& other) : channel_(other.channel_), plan_(other.plan_) {}

std::vector<int64_t> Shards::draw_seeds() {
  std::vector<int64_t> seeds(plan_.layouts.size());
  std::ranges::generate(seeds, &Table::draw_seed);
  const at::Tensor shared = channel_.broadcast(at::tensor(seeds, at::kLong), 0, sent_.control);
  std::copy_n(shared.const_data_ptr<int64_t>(), seeds.size(), seeds.begin());
  return seeds;
}

std::vector<Table> Shards::make_tables(std::vector<TableConfig> configs) {
  const std::vector<int64_t> seeds = draw_seeds();
  for (size_t i = 0; i < configs.size(); ++i) {
    // Replicas that started apart would stay apart.
    at::Tensor& pretrained = configs[i].pretrained;
    if (pretrained.defined() && !plan_.layouts[i].is_sharded() && channel_.ranks() > 1) {
      pretrained = channel_.broadcast(pretrained.detach().to(configs[i].dtype), 0, sent_.control);
    }
  }
  std::vector<Table> tables;
  tables.reserve(configs.size());
  for (size_t i = 0; i < configs.size(); ++i) {
    tables.emplace_back(std::move(configs[i]), seeds[i], plan_.layouts[i].shard_of(rank()));
  }
  return tables;
}

std::vector<Shards::Header> Shards::blank_headers() const {
  return {static_cast<size_t>(channel_.ranks()), {std::vector<int64_t>(plan_.layouts.size())}};
}

std::vector<Shards::Header> Shards::roll_call(Call call, const std::vector<Header>& to_each) {
  constexpr std::array kCallNames{"a lookup", "a gradient norm", "a clamp of gradients",
                                  "apply_gradients"};
  constexpr int64_t kFields = 5;
  Numbers outgoing;
  for (const Header& header : to_each) {
    outgoing.push_back({static_cast<int64_t>(call), header.sends_any, header.fault,
                        std::bit_cast<int64_t>(header.factor), header.settings});
    outgoing.back().insert(outgoing.back().end(), header.counts.begin(), header.counts.end());
  }
  std::vector<Header> from_each;
  for (const std::vector<int64_t>& numbers : channel_.exchange(outgoing, sent_.control)) {
    const auto theirs = static_cast<size_t>(numbers[0]);
    TORCH_CHECK(theirs == static_cast<size_t>(call), "Embedding: rank ", rank(), " is at ",
                kCallNames[static_cast<size_t>(call)], ", but rank ", from_each.size(), " is at ",
                theirs < kCallNames.size() ? kCallNames[theirs] : "another collective",
                "; every rank must make the same calls in the same order");
    from_each.push_back({{numbers.begin() + kFields, numbers.end()},
                         numbers[1] != 0,
                         numbers[2],
                         std::bit_cast<double>(numbers[3]),
                         numbers[4]});
  }
  return from_each;
}

std::optional<std::string> Shards::share_refusal(const std::vector<Header>& from_each,
                                                 const std::string& reason) {
  const auto first =
      std::ranges::find_if(from_each, [](const Header& header) { return header.fault > 0; });
  if (first == from_each.end()) {
    return std::nullopt;
  }
  const int64_t root = first - from_each.begin();
  at::Tensor text = at::zeros({first->fault}, at::kByte);
  if (root == rank()) {
    std::ranges::copy(reason, static_cast<char*>(text.mutable_data_ptr()));
  }
  text = channel_.broadcast(text, root, sent_.control);
  return c10::str("Embedding: rank ", root, " refused its batch, so no rank looked one up. ",
                  std::string_view(static_cast<const char*>(text.const_data_ptr()), text.numel()));
}

}  // namespace sparseloom
