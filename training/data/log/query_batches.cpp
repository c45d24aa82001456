#include "training/data/log/query_batches.h"

#include "training/data/id_reader.h"
#include "training/data/log/batch_builder.h"
#include "training/data/log/read_clicks.h"

namespace sparseloom::training {
namespace {

using Items = std::span<const int32_t>;

constexpr int32_t kItemsAtOnce = 1 << 14;
constexpr int64_t kMostQueries = 2048;
constexpr int64_t kMostAttentionEntries = 1 << 22;

int64_t queries_in_a_batch(const Encoding& encoding) {
  const int64_t length = encoding.schema.sequence_length;
  return std::clamp<int64_t>(kMostAttentionEntries / (length * length / 2 + 1), 1, kMostQueries);
}

/// Rows that are in memory stay there.
std::filesystem::path scratch_folder_for(const Input& input) {
  return input.rows ? "" : std::filesystem::temp_directory_path();
}

/// Collects the queries of a batch, with what it takes to make and score their lists.
class Queries {
 public:
  Queries(const std::shared_ptr<const Encoding>& encoding, bool pinned)
      : encoding_(encoding), log_(*encoding->log), builder_(encoding, pinned) {}

  /// None for a user that the log lacks. It lasts until the next call.
  Timeline timeline_of(int32_t user) {
    return user == log_.users.nobody() ? Timeline() : log_.timelines.find(user, chunk_);
  }

  void add(int32_t user, std::initializer_list<Items> owned, Items wanted, Items targets = {}) {
    history_.clear();
    for (const Items items : owned) {
      audience_.owned.extend(items);
      std::ranges::copy_if(items, std::back_inserter(history_),
                           [&](int32_t item) { return log_.items.knows(item); });
    }
    const size_t length = encoding_->schema.sequence_length;
    const Items history(history_);
    builder_.add_query(user, length > 0 ? history.last(std::min(length, history.size())) : history,
                       targets);
    audience_.owned.close_as_set();
    audience_.wanted.extend(wanted);
    audience_.wanted.close_as_set();
    audience_.has_history.push_back(!history.empty());
    audience_.is_known.push_back(log_.users.knows(user));
  }

  Batch finish() {
    Batch batch = builder_.finish();
    batch.audience = std::exchange(audience_, {});
    return batch;
  }

 private:
  std::shared_ptr<const Encoding> encoding_;
  const Log& log_;
  LogBatchBuilder builder_;
  Audience audience_;
  Timelines::Chunk chunk_;
  std::vector<int32_t> history_;
};

/// `add(queries, index)` adds the query of one of `indices`, which the ranks take in turn.
BatchSource shared_out(const std::shared_ptr<const Encoding>& encoding,
                       std::vector<int32_t> indices, const StreamOptions& options,
                       std::function<void(Queries&, int32_t)> add) {
  return [indices = std::move(indices), options, add = std::move(add),
          size = queries_in_a_batch(*encoding) * options.world_size,
          queries = Queries(encoding, options.pin_memory),
          next = int64_t{0}]() mutable -> std::optional<Batch> {
    const int64_t count = std::min(size, std::ssize(indices) - next);
    if (count == 0) {
      return std::nullopt;
    }
    for (int64_t i = options.rank; i < count; i += options.world_size) {
      add(queries, indices[next + i]);
    }
    next += count;
    Batch batch = queries.finish();
    batch.whole_size = count;
    return batch;
  };
}

std::vector<int32_t> users_with_rows(const Timelines& timelines, Split split) {
  std::vector<int32_t> users;
  for (size_t index = 0; index < timelines.chunks(); ++index) {
    const Timelines::Chunk chunk = timelines.read(index);
    for (int32_t user = chunk.first_user; user < chunk.end_user(); ++user) {
      if (!chunk[user].of(split).empty()) {
        users.push_back(user);
      }
    }
  }
  return users;
}

BatchSource further_batches(const std::shared_ptr<const Encoding>& encoding,
                            const std::shared_ptr<const FurtherRows>& rows,
                            const StreamOptions& options) {
  return shared_out(encoding, users_with_rows(rows->timelines, Split::kTest), options,
                    [log = encoding->log, rows, chunk = Timelines::Chunk()](Queries& queries,
                                                                            int32_t index) mutable {
                      const int32_t user = log->users.find(rows->users[index]);
                      queries.add(user, {queries.timeline_of(user).items},
                                  rows->timelines.find(index, chunk).items);
                    });
}

BatchSource labelled_batches(const std::shared_ptr<const Encoding>& encoding, const Input& input,
                             const ReadOptions& options) {
  const Log& log = *encoding->log;
  const StreamOptions stream{.pin_memory = options.pin_memory};
  if (options.is_training_data) {
    const bool has_test_rows = log.rows[2] > log.test.rows;
    const Split split = options.split.value_or(has_test_rows ? Split::kTest : Split::kValid);
    if (split == Split::kTrain || (split == Split::kTest ? !has_test_rows : log.rows[1] == 0)) {
      throw UserError(input.name(), ": is the run's own log, and has no held-out ",
                      kSplitNames[static_cast<size_t>(split)], " rows to score");
    }
    return held_out_batches(encoding, split, stream);
  }
  if (options.split && encoding->spec.split_column.empty()) {
    throw UserError("--split: ", input.name(),
                    " has no split column, and the run drew no split from it");
  }
  const auto rows = std::make_shared<FurtherRows>(
      read_further_rows(*encoding, log, input, FileRole::kNew, options.split.value_or(Split::kTest),
                        options.encoding, scratch_folder_for(input)));
  if (rows->rows == 0) {
    throw UserError(input.name(), ": has no rows to evaluate");
  }
  check_are_later(*rows, log, input.name());
  return further_batches(encoding, rows, stream);
}

/// A query for each row of a file of users.
class RequestedBatches {
 public:
  RequestedBatches(const std::shared_ptr<const Encoding>& encoding, const Input& input,
                   const ReadOptions& options)
      : encoding_(encoding),
        path_(input.name()),
        batch_size_(std::min(options.batch_size, queries_in_a_batch(*encoding))),
        queries_(encoding, options.pin_memory) {
    const LogSpec& spec = encoding->spec.log.value();
    std::vector<Texts> columns = {{spec.users.column, spec.users.key}};
    if (options.reads_item) {
      columns.push_back({spec.items.column, spec.items.key});
    }
    reader_ = std::make_shared<IdReader>(encoding->spec, input, "--data", columns,
                                         options.copy_columns, options.encoding);
    if (!options.history.empty()) {
      fresh_ = read_further_rows(*encoding, *encoding->log, options.history, FileRole::kNew, {},
                                 options.encoding, scratch_folder_for(options.history));
      note_unknown_items(options.history.name());
    }
  }

  std::optional<Batch> operator()() {
    const Log& log = *encoding_->log;
    std::optional<IdRows> rows = reader_->next(batch_size_);
    if (!rows) {
      if (new_items_ > 0) {
        note(concat(path_, ": ", new_items_, " of its items are new, and share one vector"));
      }
      if (strangers_ > 0) {
        note(concat(path_, ": ", strangers_, strangers_ == 1 ? " user is" : " users are",
                    " not in the log"));
      }
      return std::nullopt;
    }
    for (size_t row = 0; row < rows->ids[0].size(); ++row) {
      const int32_t user = log.users.find(rows->ids[0][row]);
      const int32_t fresh = fresh_.users.find(rows->ids[0][row]);
      const bool has_fresh = fresh != Vocabulary::kUnknown;
      const int32_t item = rows->ids.size() > 1 ? log.items.find(rows->ids[1][row]) : 0;
      new_items_ += item == log.items.nobody() ? 1 : 0;
      strangers_ += user == log.users.nobody() && !has_fresh ? 1 : 0;
      queries_.add(user,
                   {queries_.timeline_of(user).items,
                    has_fresh ? fresh_.timelines.find(fresh, fresh_chunk_).items : Items()},
                   {}, Items(&item, rows->ids.size() - 1));
    }
    Batch batch = queries_.finish();
    batch.copied = std::move(rows->copied);
    return batch;
  }

 private:
  void note_unknown_items(const std::string& name) const {
    int64_t unknown = 0;
    for (size_t chunk = 0; chunk < fresh_.timelines.chunks(); ++chunk) {
      unknown += std::ranges::count_if(fresh_.timelines.read(chunk).lists.items, [&](int32_t item) {
        return item >= encoding_->log->items.nobody();
      });
    }
    if (unknown > 0) {
      note_skipped(name, unknown, "row", "with an item that the run does not have");
    }
  }

  std::shared_ptr<const Encoding> encoding_;
  std::string path_;
  int64_t batch_size_;
  Queries queries_;
  std::shared_ptr<IdReader> reader_;
  FurtherRows fresh_;
  Timelines::Chunk fresh_chunk_;
  int64_t strangers_ = 0;
  int64_t new_items_ = 0;
};

}  // namespace

BatchSource held_out_batches(const std::shared_ptr<const Encoding>& encoding, Split split,
                             const StreamOptions& options) {
  const std::shared_ptr<const Log>& log = encoding->log;
  if (split == Split::kTest && log->test.rows > 0) {
    return further_batches(encoding, {log, &log->test}, options);
  }
  std::vector<int32_t> users = users_with_rows(log->timelines, split);
  // Every user against every item, after each epoch, would grow with the square of the log.
  if (const int64_t most = encoding->spec.log.value().valid_users;
      split == Split::kValid && std::ssize(users) > most) {
    note(concat("validation scores ", most, " of its ", users.size(),
                " users; see data.log.valid_users"));
    Random(encoding->spec.seed).shuffle(users);
    users.resize(most);
    std::ranges::sort(users);
  }
  return shared_out(encoding, std::move(users), options, [split](Queries& queries, int32_t user) {
    const Timeline timeline = queries.timeline_of(user);
    queries.add(user, {timeline.before(split)}, timeline.of(split));
  });
}

BatchSource file_batches(const std::shared_ptr<const Encoding>& encoding, const Input& input,
                         const ReadOptions& options) {
  return options.labels ? labelled_batches(encoding, input, options)
                        : RequestedBatches(encoding, input, options);
}

BatchSource item_batches(const std::shared_ptr<const Encoding>& encoding, bool pinned) {
  return [builder = LogBatchBuilder(encoding, pinned), end = encoding->log->items.nobody() + 1,
          next = 0]() mutable -> std::optional<Batch> {
    if (next == end) {
      return std::nullopt;
    }
    for (const int32_t last = next + std::min(kItemsAtOnce, end - next); next < last; ++next) {
      builder.add_item(next);
    }
    return builder.finish();
  };
}

}  // namespace sparseloom::training
