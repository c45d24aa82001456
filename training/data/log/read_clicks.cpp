#include "training/data/log/read_clicks.h"

#include <unordered_set>

namespace sparseloom::training {
namespace {

enum ClickColumn : size_t { kUser, kItem, kTime, kSplit };

std::vector<ColumnRequest> click_columns(const DataSpec& spec, FileRole role) {
  const LogSpec& log = spec.log.value();
  const auto request = [](const std::string& name, const char* key, bool is_optional) {
    return ColumnRequest{name, key, is_optional || name.empty(), false, !name.empty()};
  };
  return {{log.users.column, "data.log.user"},
          {log.items.column, "data.log.item"},
          request(spec.time_column, "data.time", role == FileRole::kNew),
          request(spec.split_column, "data.split", role != FileRole::kTraining)};
}

Split split_of(const Block& block, size_t row, const DataSpec& spec, FileRole role, Split usual) {
  const std::vector<Cell>& cells = block.columns[kSplit].cells;
  if (cells.empty()) {
    return usual;
  }
  const std::optional<Split> split =
      spec.spelling.missing.contains(cells[row]) ? kNoSplit : parse_split(cells[row].spelled());
  if (role == FileRole::kHeldOut) {
    if (split == Split::kTrain) {
      block.fail(kSplit, row, "marks a training row, in a file that is held out");
    }
    return usual;
  }
  if (!split || (split == kNoSplit && !spec.skip_unsplit)) {
    block.fail(kSplit, row, "is not train, valid or test",
               split ? "; set data.skip_unsplit to true to skip such rows" : "");
  }
  return *split;
}

}  // namespace

void ClickReader::read(const Input& input, FileRole role, Split split,
                       const std::string& encoding) {
  TableReader reader(input, spec.file_options(encoding), click_columns(spec, role));
  int64_t nameless = 0, unsplit = 0;
  for (Prefetcher<Block> blocks([&] { return reader.next(); }, input.is_long());
       auto block = blocks.next();) {
    clear_missing_in(spec.spelling, *block);
    for (const size_t column : {kUser, kItem}) {
      if (block->columns[column].is_list) {
        throw UserError(block->source.file, ", column ", quote(block->columns[column].name),
                        ": holds lists, but a log has one user and one item in each row");
      }
    }
    Ids ids(spec.spelling, block->separator);
    const auto user_ids = ids.of(block->columns[kUser].cells);
    const auto item_ids = ids.of(block->columns[kItem].cells);
    const bool has_times = !block->columns[kTime].cells.empty();
    const auto times = has_times ? quantities.times(*block, kTime) : std::vector<double>();
    std::vector<Click> kept;
    for (size_t row = 0; row < block->size(); ++row) {
      if (user_ids[row].empty() || item_ids[row].empty()) {
        ++nameless;
      } else if (has_times && std::isnan(times[row])) {
        block->fail(kTime, row, "is not allowed; with data.time, every row of a log needs one");
      } else if (const Split own = split_of(*block, row, spec, role, split); own == kNoSplit) {
        ++unsplit;
      } else {
        marks_valid_rows |= role == FileRole::kTraining && own == Split::kValid;
        kept.push_back({has_times ? times[row] : NAN, users.add(user_ids[row]),
                        items.add(item_ids[row]), own});
      }
    }
    clicks.add(kept);
  }
  for (const auto& [count, which] :
       {std::pair{nameless, "with no user or no item"}, {unsplit, "in no split"}}) {
    if (count > 0) {
      note_skipped(input.name(), count, "row", which);
    }
  }
}

void sort_by_time(std::vector<Click>& clicks) {
  std::ranges::stable_sort(clicks, {}, [](const Click& click) {
    return std::pair(std::isnan(click.time) ? INFINITY : click.time, click.split);
  });
}

FurtherRows read_further_rows(const Encoding& encoding, const Log& log, const Input& input,
                              FileRole role, std::optional<Split> only,
                              const std::string& text_encoding,
                              const std::filesystem::path& folder) {
  const DataSpec& spec = encoding.spec;
  ClickReader reader{spec, QuantityReader(spec.spelling, encoding.conventions, encoding.clock),
                     ClickFile(folder)};
  reader.read(input, role, only.value_or(Split::kTest), text_encoding);
  std::vector<int32_t> items(reader.items.size());
  for (int32_t item = 0; item < reader.items.size(); ++item) {
    const int32_t own = log.items.find(reader.items[item]);
    items[item] = own == log.items.nobody() ? own + item : own;
  }
  FurtherRows further{.timelines = Timelines(RecordFile::create(folder))};
  int64_t known = 0;
  Timelines::Chunk chunk;
  const auto add = [&](int32_t index, std::vector<Click>& clicks) {
    std::erase_if(clicks, [&](const Click& click) { return only && click.split != only; });
    for (Click& click : clicks) {
      click = {click.time, click.user, items[click.item], Split::kTest};
    }
    if (const int32_t user = log.users.find(reader.users[index]);
        role == FileRole::kNew && !only && user != log.users.nobody()) {
      // Exports of the latest rows overlap with the log.
      const Timeline own = log.timelines.find(user, chunk);
      const std::unordered_set<int32_t> owned(own.items.begin(), own.items.end());
      known += static_cast<int64_t>(std::erase_if(clicks, [&](const Click& click) {
        return owned.contains(click.item) && (!spec.log->is_ordered || click.time <= own.last_time);
      }));
    }
    sort_by_time(clicks);
    further.timelines.add(clicks);
    further.rows += std::ssize(clicks);
  };
  reader.clicks.for_each_user(positions_between(0, reader.users.size()), add);
  further.timelines.flush();
  if (known > 0) {
    note_skipped(input.name(), known, "row", "that the log already has");
  }
  further.users = std::move(reader.users);
  return further;
}

void check_are_later(const FurtherRows& rows, const Log& log, const std::string& origin) {
  Timelines::Chunk further, own;
  for (int32_t index = 0; index < rows.users.size(); ++index) {
    const Timeline later = rows.timelines.find(index, further);
    const int32_t user = log.users.find(rows.users[index]);
    if (std::isnan(later.first_time) || user == log.users.nobody()) {
      continue;
    }
    const Timeline history = log.timelines.find(user, own);
    if (later.first_time < history.last_time ||
        (later.first_time == history.last_time &&
         std::ranges::count(later.items, history.items.back()) > 0)) {
      throw UserError(
          origin, ": the user ", quote(rows.users[index]), " has a row that is in the log, or ",
          "earlier than one there, so the model would see the future; score only rows that "
          "follow the log's, or train without data.time");
    }
  }
}

}  // namespace sparseloom::training
