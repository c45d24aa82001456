#include "training/data/log/attributes.h"

#include "training/data/log/spec.h"

namespace sparseloom::training {
namespace {

constexpr size_t kBlankRowsAtOnce = 1 << 16;

/// The files' rows, with the first of the requests answered by the column of their ids.
BlockSource listed_blocks(const DataSpec& spec, const PartySpec& party,
                          std::vector<ColumnRequest> requests) {
  if (party.files.empty()) {
    return [] { return std::nullopt; };
  }
  requests[0].name = party.key;
  return [reader = std::make_shared<TableReader>(party.files, spec.other_file_options(),
                                                 std::move(requests))] { return reader->next(); };
}

/// Rows that hold nothing but these members' ids.
Block blank_block(const std::vector<ColumnRequest>& requests, const Party& party,
                  std::span<const int32_t> members) {
  Block block{.lines = std::vector<int64_t>(members.size())};
  for (const ColumnRequest& request : requests) {
    block.columns.push_back({.name = request.name, .cells = std::vector<Cell>(members.size())});
  }
  std::ranges::transform(members, block.columns[0].cells.begin(), [&](int32_t member) {
    return member == party.nobody() ? Cell() : Cell(party.ids[member]);
  });
  return block;
}

}  // namespace

Vocabulary listed_ids(const DataSpec& spec, Side side) {
  const PartySpec& party = spec.log.value().of(side);
  const BlockSource blocks = listed_blocks(spec, party, {column_requests(spec, {.side = side})[0]});
  Vocabulary listed;
  while (std::optional<Block> block = blocks()) {
    clear_missing_in(spec.spelling, *block);
    Ids ids(spec.spelling, block->separator);
    for (size_t row = 0; const std::string_view id : ids.of(block->columns[0].cells)) {
      const int32_t expected = listed.size();
      if (id.empty() || block->columns[0].is_list) {
        block->fail(0, row, "is not the id of one ", party.name);
      }
      if (listed.add(id) != expected) {
        block->fail(0, row, "has an earlier row too, but each ", party.name, " may have one");
      }
      ++row;
    }
  }
  return listed;
}

Attributes::Attributes(const Encoding& encoding, Side side, const Party& party,
                       const Vocabulary& listed, Sightings& sightings, Learner& learner)
    : side_(side), listed_(listed.size()) {
  for (int32_t row = 0; row < listed.size(); ++row) {
    order_.push_back(party.find(listed[row]));
  }
  for (int32_t member = 0; member <= party.nobody(); ++member) {
    if (member == party.nobody() || listed.find(party.ids[member]) == Vocabulary::kUnknown) {
      order_.push_back(member);
    }
  }

  const ParseOptions options{.labels = false, .sightings = &sightings, .side = side};
  const PartySpec& spec = encoding.spec.log.value().of(side);
  const auto requests = column_requests(encoding.spec, options);
  auto blocks = [&, files = listed_blocks(encoding.spec, spec, requests),
                 unlisted = std::span(order_).subspan(listed_)]() mutable {
    std::optional<Block> block = files();
    if (const size_t count = std::min(unlisted.size(), kBlankRowsAtOnce); !block && count > 0) {
      block = blank_block(requests, party, unlisted.first(count));
      unlisted = unlisted.subspan(count);
    }
    return block;
  };
  RowParser parser(encoding, spec.name + "s", options, std::move(blocks));
  for (auto member = order_.begin(); std::optional<Rows> rows = parser.next();) {
    if (rows->size > order_.end() - member) {
      throw UserError(rows->source.file, ": has changed while it was read");
    }
    std::vector<int64_t> counts(rows->size);
    for (int64_t& count : counts) {
      count = *member == party.nobody() ? 0 : party.counts[*member];
      ++member;
    }
    learner.observe(*rows, side, counts);
    blocks_.push_back(std::move(*rows));
  }
}

void Attributes::encode(const Encoding& encoding, const Learner& learner, Party& party) && {
  Rows all;
  for (Rows& block : blocks_) {
    learner.renumber(block);
    encoding.encode(block, side_);
    block.splits.clear();
    all.append(std::exchange(block, {}));
  }
  std::vector<int32_t> row_of(order_.size());
  for (int32_t row = 0; row < std::ssize(order_); ++row) {
    row_of[order_[row]] = row;
  }
  party.features = all.select(row_of);

  const bool has_attributes = std::ranges::any_of(encoding.spec.features, [&](auto& feature) {
    return feature.info.side == side_ && !is_own_id(feature, encoding.spec.log.value());
  });
  for (int32_t member = 0; member < party.nobody(); ++member) {
    party.is_known.push_back(party.counts[member] > 0 ||
                             (has_attributes && row_of[member] < listed_));
  }
}

}  // namespace sparseloom::training
