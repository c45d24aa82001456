// Merged gradients travel to the ranks that hold their rows.
#include <ATen/Functions.h>

#include <bit>

#include "csrc/core/check.h"
#include "csrc/embedding/sharding/shards.h"

namespace sparseloom {
namespace {

/// In place of a count. With a count of zero, the table's step still advances, as on every rank.
constexpr int64_t kNoGradient = -1;

/// The sections that each table has in a parcel.
enum Field : size_t { kKeys, kSightings, kValues, kFields };

Parcel::Section describe_field(const Table& table, size_t field, int64_t count) {
  count = std::max<int64_t>(count, 0);
  if (field == kValues) {
    return {{count, table.config().dim}, table.math_options().dtype().toScalarType()};
  }
  return {{field == kKeys || table.config().dynamic ? count : 0}, at::kLong};
}

int64_t hash_settings(std::span<const Table> tables) {
  uint64_t hash = 0;
  for (const Table& table : tables) {
    hash = random_bits(hash, std::bit_cast<uint64_t>(table.learning_rate()));
    hash = random_bits(hash, table.config().frozen);
    hash = random_bits(hash, static_cast<uint64_t>(table.config().dtype));
  }
  return static_cast<int64_t>(hash);
}

const at::Tensor& keys_of(const Piece& piece) {
  return piece.entries.ids.defined() ? piece.entries.ids : piece.entries.rows;
}

void pack(const Piece& piece, const Layout& layout, const at::Tensor& order, size_t table,
          const Parcel& parcel) {
  const auto put = [&](Field field, const at::Tensor& source) {
    const size_t index = table * kFields + field;
    if (!layout.is_sharded()) {
      parcel.repeat(index, source);
    } else if (!order.defined()) {
      parcel.fill(index, source);
    } else if (field == kValues) {
      parcel.gather(index, source, order.to(source.device()));
    } else {
      parcel.fill(index, source.index_select(0, order));
    }
  };
  put(kKeys, keys_of(piece));
  put(kValues, piece.values);
  if (piece.entries.sightings.defined()) {
    put(kSightings, piece.entries.sightings);
  }
}

/// One piece for each rank.
Pieces unpack(const Table& table, size_t index, const Parcel& parcel, int64_t ranks) {
  Entries all = table.entries_of(parcel.joined(index * kFields + kKeys));
  if (table.config().dynamic) {
    all.sightings = parcel.joined(index * kFields + kSightings).cpu();
  }
  Pieces pieces;
  for (int64_t rank = 0, first = 0; rank < ranks; ++rank) {
    const at::Tensor values = parcel.section(rank, index * kFields + kValues).to(table.device());
    const auto own = [&](const at::Tensor& each) {
      return each.defined() ? each.narrow(0, first, values.size(0)) : each;
    };
    pieces.push_back(
        {{.rows = own(all.rows), .ids = own(all.ids), .sightings = own(all.sightings)}, values});
    first += values.size(0);
  }
  return pieces;
}

}  // namespace

std::vector<int64_t> Shards::deliver(Call call, std::span<const Table> tables, Gradients& gradients,
                                     const at::Tensor& variable) {
  const int64_t ranks = channel_.ranks();
  Gradients::Handover handover = gradients.hand_over(variable, /*divisor=*/ranks);
  const bool sends_any = std::ranges::any_of(
      handover.by_table, [](const std::optional<Piece>& piece) { return piece.has_value(); });
  std::vector<Header> to_each(
      ranks, {std::vector(tables.size(), kNoGradient), sends_any, handover.overflowed,
              handover.factor, call == Call::Update ? hash_settings(tables) : 0});
  std::vector<at::Tensor> keys(tables.size());
  std::ranges::transform(handover.by_table, keys.begin(), [](const std::optional<Piece>& piece) {
    return piece ? keys_of(*piece) : at::Tensor();
  });
  const std::vector<Grouping> groupings = group_by_owner(keys, plan_.layouts);
  for (size_t table = 0; table < tables.size(); ++table) {
    for (int64_t rank = 0; keys[table].defined() && rank < ranks; ++rank) {
      to_each[rank].counts[table] = groupings[table].counts[rank];
    }
  }
  const std::vector<Header> from_each = roll_call(call, to_each);
  for (int64_t other = 1; other < ranks; ++other) {
    TORCH_CHECK(from_each[other].settings == from_each[0].settings, "Embedding: every rank must ",
                "have the same learning rates, dtypes and frozen tables, but rank ", other,
                " differs from rank 0. Give a scheduler the same figures on all ranks.");
  }
  rescale_inbox(from_each);

  if (std::ranges::any_of(from_each, &Header::sends_any)) {
    const auto parcel_for = [&](const std::vector<Header>& headers) {
      return Parcel(ranks, tables.size() * kFields, channel_.device_for(variable.device()),
                    [&](int64_t rank, size_t section) {
                      const size_t table = section / kFields;
                      return describe_field(tables[table], section % kFields,
                                            headers[rank].counts[table]);
                    });
    };
    Parcel outgoing = parcel_for(to_each);
    for (size_t table = 0; table < tables.size(); ++table) {
      if (const std::optional<Piece> piece = std::exchange(handover.by_table[table], {})) {
        pack(*piece, plan_.layouts[table], groupings[table].order, table, outgoing);
      }
    }
    Parcel incoming = parcel_for(from_each);
    channel_.send(outgoing, incoming, sent_.gradients)();
    for (size_t table = 0; table < tables.size(); ++table) {
      Pieces pieces = unpack(tables[table], table, incoming, ranks);
      for (int64_t rank = 0; rank < ranks; ++rank) {
        if (from_each[rank].counts[table] != kNoGradient) {
          inbox_.push_back({rank, table, std::move(pieces[rank])});
        }
      }
    }
  }

  std::vector<int64_t> overflowed;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    if (from_each[rank].fault != 0) {
      overflowed.push_back(rank);
    }
  }
  return overflowed;
}

// Each delivery follows its sender's variable, as if it had not left yet. So replicas stay equal
// even if the ranks clip by different factors.
void Shards::rescale_inbox(const std::vector<Header>& from_each) {
  std::erase_if(inbox_,
                [&](const Delivery& delivery) { return from_each[delivery.sender].factor == 0; });
  for (const Delivery& delivery : inbox_) {
    if (const double factor = from_each[delivery.sender].factor; factor != 1) {
      delivery.piece.values.mul_(factor);
    }
  }
}

std::vector<Pieces> Shards::inbox_by_table() const {
  std::vector<Pieces> by_table(plan_.layouts.size());
  for (const Delivery& delivery : inbox_) {
    by_table[delivery.table].push_back(delivery.piece);
  }
  return by_table;
}

at::Tensor Shards::gradient_norm(std::span<const Table> tables, Gradients& gradients,
                                 const at::Tensor& variable, double p) {
  if (!deliver(Call::Norm, tables, gradients, variable).empty()) {
    return at::full({}, INFINITY, variable.options());
  }
  std::vector norms{at::zeros({}, variable.options())};
  const std::vector<Pieces> by_table = inbox_by_table();
  for (size_t table = 0; table < tables.size(); ++table) {
    if (!by_table[table].empty() && (tables[table].shard() || rank() == 0)) {
      norms.push_back(merged_norm(tables[table], by_table[table], p).to(variable.options()));
    }
  }
  const auto own = at::linalg_vector_norm(at::stack(norms), p).item<double>();
  std::vector<double> all;
  for (const std::vector<int64_t>& bits :
       channel_.exchange(Numbers(channel_.ranks(), {std::bit_cast<int64_t>(own)}), sent_.control)) {
    all.push_back(std::bit_cast<double>(bits.front()));
  }
  return at::linalg_vector_norm(at::tensor(all, at::kDouble), p).to(variable.options());
}

void Shards::clamp_gradients(std::span<const Table> tables, Gradients& gradients,
                             const at::Tensor& variable, optim::Interval range) {
  deliver(Call::Clamp, tables, gradients, variable);  // The update refuses an overflow.
  std::vector<Pieces> by_table = inbox_by_table();
  merge_pieces(tables, by_table);
  for (const Delivery& first : std::exchange(inbox_, {})) {
    // The sum goes on under the name of its first sender, who is the same for every rank.
    for (Piece& piece : std::exchange(by_table[first.table], {})) {
      piece.values.clamp_(range.low, range.high);
      inbox_.push_back({first.sender, first.table, std::move(piece)});
    }
  }
}

void Shards::move_to_tables(std::span<const Table> tables) {
  for (Delivery& delivery : inbox_) {
    move_to_table(delivery.piece, tables[delivery.table]);
  }
}

void Shards::apply_gradients(std::span<Table> tables, Gradients& gradients,
                             const at::Tensor& variable) {
  const std::vector<int64_t> overflowed = deliver(Call::Update, tables, gradients, variable);
  // Whether the step is taken or refused, the next one starts afresh.
  std::vector<Pieces> by_table = inbox_by_table();
  inbox_.clear();
  gradients.clear(variable);
  if (const Fault fault{Fault::Kind::NotFinite}; !overflowed.empty()) {
    throw_fault(fault, c10::str("Embedding.apply_gradients: the gradient on rank",
                                overflowed.size() > 1 ? "s " : " ", c10::Join(", ", overflowed),
                                " ", describe(fault)));
  }
  update_tables(tables, std::move(by_table), variable.device());
}

}  // namespace sparseloom
