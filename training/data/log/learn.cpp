#include "training/data/log/learn.h"

#include "training/data/log/attributes.h"
#include "training/data/log/hold_out.h"

namespace sparseloom::training {
namespace {

/// Gives the party the ids of the log and of its attributes, and returns the new number of each of
/// `seen`, which gains the listed ones.
std::vector<int32_t> number_in_order(Vocabulary seen, const Vocabulary& listed, Party& party,
                                     const PartySpec& spec) {
  const int32_t in_log = seen.size();
  bool has_match = spec.files.empty() || in_log == 0;
  for (int32_t row = 0; row < listed.size(); ++row) {
    has_match |= seen.add(listed[row]) < in_log;
  }
  if (!has_match) {
    throw UserError("data.log.", spec.name, "s: the column ", quote(spec.key), " of ",
                    spec.files[0], " has none of the log's ", spec.name, "s, such as ",
                    quote(seen[0]));
  }
  std::vector<int32_t> order = positions_between(0, seen.size());
  std::ranges::sort(order, {}, [&](int32_t index) { return seen[index]; });
  std::vector<int32_t> numbers(order.size());
  for (const int32_t index : order) {
    numbers[index] = party.ids.add(seen[index]);
  }
  party.counts.resize(numbers.size());
  return numbers;
}

void add_former_rows(const Log& former, ClickReader& reader) {
  for (size_t index = 0; index < former.timelines.chunks(); ++index) {
    const Timelines::Chunk chunk = former.timelines.read(index);
    std::vector<Click> clicks;
    for (int32_t user = chunk.first_user; user < chunk.end_user(); ++user) {
      const Timeline timeline = chunk[user];
      for (const int32_t item : timeline.items) {
        clicks.push_back({timeline.last_time, reader.users.add(former.users.ids[user]),
                          reader.items.add(former.items.ids[item]), Split::kTrain,
                          /*is_former=*/true});
      }
    }
    reader.clicks.add(clicks);
  }
}

void read_timelines(Encoding& encoding, const Encoding* former, const Vocabulary& listed_users,
                    const Vocabulary& listed_items, const std::filesystem::path& folder, Log& log) {
  const DataSpec& spec = encoding.spec;
  const auto conventions = former != nullptr ? std::optional(encoding.conventions) : std::nullopt;
  ClickReader reader{spec, QuantityReader(spec.spelling, conventions, encoding.clock),
                     ClickFile(folder)};
  if (former != nullptr) {
    add_former_rows(*former->log, reader);
  }
  reader.read(spec.splits[0].files, FileRole::kTraining, Split::kTrain);
  HoldOut hold_out(reader);
  encoding.conventions = reader.quantities.conventions();
  encoding.clock = reader.quantities.clock();
  if (!spec.splits[1].files.empty()) {
    reader.read(spec.splits[1].files, FileRole::kHeldOut, Split::kValid);
  }
  const LogSpec& parties = spec.log.value();
  const auto users =
      number_in_order(std::move(reader.users), listed_users, log.users, parties.users);
  const auto items =
      number_in_order(std::move(reader.items), listed_items, log.items, parties.items);

  log.timelines = Timelines(RecordFile::create(folder));
  reader.clicks.for_each_user(users, [&](int32_t user, std::vector<Click>& clicks) {
    for (Click& click : clicks) {
      click.item = items[click.item];
    }
    hold_out.assign(log.users.ids[user], clicks);
    for (const Click& click : clicks) {
      ++log.rows[static_cast<size_t>(click.split)];
      if (click.split == Split::kTrain) {
        ++log.users.counts[user];
        ++log.items.counts[click.item];
      }
    }
    log.timelines.add(clicks);
  });
  log.timelines.flush();
  if (hold_out.outdated() > 0) {
    note_skipped("the log", hold_out.outdated(), "row",
                 "from before their user's last one in train.from");
  }
  if (hold_out.dropped() > 0) {
    note_skipped("the log", hold_out.dropped(), "row",
                 parties.is_ordered ? "with the user, item and time of an earlier one"
                                    : "with the user and item of an earlier one");
  }
}

void note_lost_items(const Log& former, const Log& log) {
  int64_t lost = 0;
  for (int32_t item = 0; item < former.items.nobody(); ++item) {
    lost += former.items.knows(item) && !log.items.knows(log.items.find(former.items.ids[item]))
                ? 1
                : 0;
  }
  if (lost > 0) {
    note(concat("data.log.items no longer has ", lost,
                " of the items that train.from knew by their attributes alone"));
  }
}

void check_splits(const DataSpec& spec, const Log& log) {
  const char* key = spec.split_by_time ? "data.split_by_time" : "data.train";
  if (log.rows[0] == 0) {
    throw UserError(key, ": ", spec.splits[0].files[0], " has no rows to train on");
  }
  if (std::ranges::max(log.users.counts) < 2) {
    throw UserError(key,
                    ": no user has two training rows, so nothing shows which items go together",
                    log.rows[1] > 0 ? "; data.valid=0 trains on the held-out rows too" : "");
  }
  if (log.rows[1] == 0 && !spec.trains_on_valid && !spec.log.value().valid_from.empty()) {
    throw UserError(key, ": no row is as late as ", quote(spec.log->valid_from));
  }
  for (size_t split = spec.trains_on_valid ? 2 : 1; split < 3; ++split) {
    if (const auto& files = spec.splits[split].files; !files.empty() && log.rows[split] == 0) {
      throw UserError("data.", kSplitNames[split], ": ", files[0],
                      " has no rows that the log lacks");
    }
  }
}

}  // namespace

void learn_log(Encoding& encoding, const Encoding* former, const std::filesystem::path& folder) {
  const DataSpec& spec = encoding.spec;
  const auto log = std::make_shared<Log>();
  const Vocabulary listed_users = listed_ids(spec, Side::kUser);
  const Vocabulary listed_items = listed_ids(spec, Side::kItem);
  read_timelines(encoding, former, listed_users, listed_items, folder, *log);
  if (const auto& files = spec.splits[2].files; !files.empty()) {
    if (log->rows[2] > 0) {
      throw UserError("data.test: the column in data.split already marks test rows; remove one of ",
                      "the two keys");
    }
    log->test = read_further_rows(encoding, *log, files, FileRole::kHeldOut, {}, "", folder);
    check_are_later(log->test, *log, "data.test");
    log->rows[2] = log->test.rows;
  }
  check_splits(spec, *log);

  Sightings sightings{std::vector<Vocabulary>(spec.tables.size()), ClassFinder(spec.label.task)};
  Learner learner(encoding, former);
  Attributes users(encoding, Side::kUser, log->users, listed_users, sightings, learner);
  Attributes items(encoding, Side::kItem, log->items, listed_items, sightings, learner);
  learner.finish(std::move(sightings));
  std::move(users).encode(encoding, learner, log->users);
  std::move(items).encode(encoding, learner, log->items);
  if (former != nullptr) {
    note_lost_items(*former->log, *log);
  }
  encoding.log = log;
  encoding.set_identity();
}

}  // namespace sparseloom::training
