// Keys travel to the ranks that hold them, and rows travel back.
#include <ATen/Functions.h>

#include "csrc/core/launch.h"
#include "csrc/core/streams.h"
#include "csrc/embedding/sharding/shards.h"

namespace sparseloom {
namespace {

/// Fills in the routes, and the entries of what will be fetched.
void find_routes(Request& request, std::span<const Table> tables, std::span<const Layout> layouts) {
  const std::span<Lookup> lookups = request.batch.lookups;
  std::vector<TableFeatures> features(tables.size());
  for (const Lookup& lookup : lookups) {
    features[lookup.table].push_back(&lookup.entries);
  }
  request.routes = route(features, layouts);

  std::vector<size_t> features_seen(tables.size());
  for (Lookup& lookup : lookups) {
    const Table& table = tables[lookup.table];
    Entries& fetched = request.fetched.emplace_back().entries;
    if (!table.shard()) {
      continue;
    }
    const Route& route = request.routes[lookup.table];
    const at::Tensor& positions = route.positions[features_seen[lookup.table]++];
    fetched = {positions.to(table.device()), lookup.entries.offsets, lookup.entries.weights};
  }
}

/// Writes the rows that each rank asked for into its sections of `replies`.
void answer(std::span<const Table> tables, const Parcel& keys, const Parcel& replies) {
  for (size_t index = 0; index < tables.size(); ++index) {
    if (const at::Tensor asked = keys.joined(index); asked.numel() > 0) {
      Entries entries = tables[index].entries_of(asked);
      tables[index].find_rows(entries);
      replies.gather(index, tables[index].weights(), entries.rows);
    }
  }
}

}  // namespace

Request Shards::request(at::Device device, std::span<const Table> tables,
                        c10::function_ref<Batch()> prepare) {
  Request request;
  try {
    request.batch = prepare();
    check_stream(device);  // A GPU reports bad ids late, and they must not travel.
    find_routes(request, tables, plan_.layouts);
  } catch (const c10::Error& error) {
    refuse(error.what_without_backtrace());
    throw;
  } catch (const std::exception& error) {
    refuse(error.what());
    throw;
  }
  const bool sends_any = std::ranges::any_of(request.routes, [](const Route& route) {
    return route.keys.defined() && route.keys.numel() > 0;
  });
  std::vector<Header> to_each = blank_headers();
  for (int64_t rank = 0; rank < channel_.ranks(); ++rank) {
    to_each[rank].sends_any = sends_any;
    for (size_t table = 0; table < tables.size(); ++table) {
      to_each[rank].counts[table] = request.routes[table].counts[rank];
    }
  }
  const std::vector<Header> from_each = roll_call(Call::Lookup, to_each);
  const std::optional<std::string> refusal = share_refusal(from_each, "");
  TORCH_CHECK(!refusal, *refusal);
  if (std::ranges::none_of(from_each, &Header::sends_any)) {
    return request;
  }

  const auto parcel_for = [&](const std::vector<Header>& headers) {
    return Parcel(channel_.ranks(), tables.size(), channel_.device_for(device),
                  [&](int64_t rank, size_t table) {
                    return Parcel::Section{{headers[rank].counts[table]}, at::kLong};
                  });
  };
  Parcel outgoing = parcel_for(to_each);
  for (size_t table = 0; table < tables.size(); ++table) {
    outgoing.fill(table, request.routes[table].keys);
  }
  for (const Header& header : from_each) {
    request.asked.push_back(header.counts);
  }
  request.wait_for_keys =
      channel_.send(outgoing, request.keys.emplace(parcel_for(from_each)), sent_.ids);
  return request;
}

void Shards::refuse(std::string reason) {
  reason = reason.empty() ? "It gave no reason." : reason;
  std::vector<Header> to_each = blank_headers();
  for (Header& header : to_each) {
    header.fault = std::ssize(reason);
  }
  share_refusal(roll_call(Call::Lookup, to_each), reason);
}

void Shards::fetch(at::Device device, std::span<const Table> tables, Request& request) {
  const at::NoGradGuard no_grad;
  std::optional<Parcel> replies;
  if (request.keys) {
    const auto parcel_for = [&](const auto& count_of) {
      return Parcel(channel_.ranks(), tables.size(), channel_.device_for(device),
                    [&](int64_t rank, size_t table) {
                      const TableConfig& config = tables[table].config();
                      return Parcel::Section{{count_of(rank, table), config.dim}, config.dtype};
                    });
    };
    Parcel outgoing =
        parcel_for([&](int64_t rank, size_t table) { return request.asked[rank][table]; });
    replies =
        parcel_for([&](int64_t rank, size_t table) { return request.routes[table].counts[rank]; });
    request.wait_for_keys();
    answer(tables, *request.keys, outgoing);
    channel_.send(outgoing, *replies, sent_.activations)();
  }

  std::vector<at::Tensor> by_table(tables.size());
  for (size_t i = 0; i < request.fetched.size(); ++i) {
    const size_t index = request.batch.lookups[i].table;
    const Table& table = tables[index];
    if (table.shard() && !by_table[index].defined()) {
      by_table[index] =
          replies ? replies->joined(index).to(table.device()) : table.weights().narrow(0, 0, 0);
    }
    request.fetched[i].rows = by_table[index];
  }
}

}  // namespace sparseloom
