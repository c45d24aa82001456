#include "training/data/dataset.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "training/data/batcher.h"
#include "training/data/graph.h"
#include "training/data/log/query_batches.h"
#include "training/data/log/training_batches.h"
#include "training/data/owners.h"
#include "training/data/pretrained_file.h"
#include "training/data/splitter.h"
#include "training/data/tensors.h"
#include "training/data/unseen.h"
#include "training/io/tables/partitions.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

Graph to_graph(Rows nodes, const Edges& edges, const DataSpec& spec, bool with_labels) {
  Graph graph;
  for (size_t split = 0; split < graph.split_nodes.size(); ++split) {
    const auto in_split = [&](int32_t row) {
      return nodes.splits[row] == static_cast<Split>(split);
    };
    graph.split_nodes[split] = to_tensor<int64_t>(positions_where(nodes.size, in_split), false);
  }
  graph.nodes = to_batch(std::move(nodes), spec, with_labels, /*pinned=*/false);
  graph.edge_index = at::stack(
      {to_tensor<int64_t>(edges.sources, false), to_tensor<int64_t>(edges.targets, false)});
  graph.edge_weights = to_tensor<float>(edges.weights, false);
  return graph;
}

/// The rows of any file, of which those in the wanted split are marked kTest, and no others.
class ChosenRows {
 public:
  ChosenRows(const Encoding& encoding, const Input& input, ReadOptions options)
      : path_(input.name()),
        options_(std::move(options)),
        rows_(encoding, input,
              {.role = options_.is_training_data ? FileRole::kTraining : FileRole::kNew,
               .labels = options_.labels,
               .copy_columns = options_.copy_columns,
               .optional_features = options_.optional_features,
               .encoding = options_.encoding}),
        has_test_fraction_(encoding.spec.splits[2].fraction > 0) {}

  RowParser& parser() { return rows_.parser(); }

  std::optional<Rows> next() {
    std::optional<Rows> rows = rows_.next();
    const bool has_splits = parser().has_splits() || options_.is_training_data;
    const bool takes_all = !options_.split && !parser().has_splits() &&
                           !(options_.is_training_data && has_test_fraction_);
    if (rows && options_.split && !has_splits) {
      throw UserError("--split: ", path_,
                      " has no split column, and the run drew no split from it");
    }
    const Split wanted = options_.split.value_or(Split::kTest);
    for (Split& split : rows ? std::span(rows->splits) : std::span<Split>()) {
      const bool is_chosen = takes_all ? split != kNoSplit : split == wanted;
      chosen_ += is_chosen ? 1 : 0;
      split = is_chosen ? Split::kTest : kNoSplit;
    }
    if (rows && takes_all && options_.is_training_data) {
      note(path_ + " is the training data and has no test rows, so all its rows are scored");
    }
    if (!rows && chosen_ == 0 && !takes_all) {
      throw UserError(path_, ": has no labelled ", kSplitNames[static_cast<size_t>(wanted)],
                      " rows; --split chooses others");
    }
    return rows;
  }

 private:
  std::string path_;
  ReadOptions options_;
  SplitRows rows_;
  bool has_test_fraction_;
  int64_t chosen_ = 0;
};

/// The same without the other rows.
std::optional<Rows> next_chosen(ChosenRows& source) {
  std::optional<Rows> rows;
  do {
    rows = source.next();
    if (rows && std::ranges::count(rows->splits, kNoSplit) > 0) {
      rows = rows->select(
          positions_where(rows->size, [&](int32_t row) { return rows->splits[row] != kNoSplit; }));
    }
  } while (rows && rows->size == 0);
  return rows;
}

/// Takes the last of the copied columns for the users, and looks up their items.
ItemLists owned_items(const Encoding& encoding, const FeatureSpec& item, Batch& batch) {
  using Event = FeatureEncoding::Event;
  const auto& events = encoding.features[&item - encoding.spec.features.data()].events;
  Ids ids(encoding.spec.spelling, 0);
  ItemLists owned;
  for (const std::string& user : batch.copied.back()) {
    for (const Event& event :
         std::ranges::equal_range(events, user_key(ids.of(user)), {}, &Event::user)) {
      owned.items.push_back(event.item);
    }
    owned.close();
  }
  batch.copied.pop_back();
  return owned;
}

}  // namespace

void Encoder::save(const fs::path& file) const {
  RecordFile records = RecordFile::create(fs::absolute(file).parent_path());
  encoding_->save(records);
  records.publish(file, /*durable=*/true);
}

Encoder Encoder::load(const fs::path& file) {
  const RecordFile records = RecordFile::open(file);
  return Encoder(std::make_shared<Encoding>(Encoding::load(records, records.last())));
}

const Schema& Encoder::schema() const { return encoding_->schema; }

std::string Encoder::identity() const { return concat(std::hex, encoding_->identity); }

bool Encoder::draws_splits() const {
  return schema().has_log || Splitter(encoding_->spec).holds_out_rows();
}

std::vector<int32_t> Encoder::rows_of(int64_t table, std::span<const std::string_view> ids) const {
  return encoding_->rows_of(table, ids);
}

std::string Encoder::id(int64_t table, int64_t row) const {
  const TableInfo& info = schema().tables.at(table);
  TORCH_CHECK(row >= 0 && row < info.rows, "table ", info.name, " has no row ", row);
  if (info.hashed) {
    return std::to_string(row);
  }
  return std::string(row == 0 ? kUnseenId : encoding_->vocabularies[table][row - 1]);
}

std::unique_ptr<BatchStream> Encoder::read(const Input& input, ReadOptions options) const {
  if (schema().has_log) {
    return prefetched(file_batches(encoding_, input, options), input.is_long());
  }
  const FeatureSpec* item = options.finds_owned ? owned_feature(encoding_->spec) : nullptr;
  if (item != nullptr) {
    options.copy_columns.push_back(item->user_column);
  }
  const auto source = std::make_shared<ChosenRows>(*encoding_, input, options);
  const auto windows = [encoding = encoding_, source](Window& window) {
    std::optional<Rows> rows = next_chosen(*source);
    if (rows) {
      encoding->encode(*rows);
      window.order = positions_between(0, rows->size);
      window.rows = std::move(*rows);
    }
    return rows.has_value();
  };
  return prefetched(
      [encoding = encoding_, options, item,
       batcher = Batcher(windows, options.batch_size)]() mutable {
        std::optional<Batch> batch;
        if (std::optional<Rows> rows = batcher.next()) {
          batch = to_batch(std::move(*rows), encoding->spec, options.labels, options.pin_memory);
          if (item != nullptr) {
            batch->audience.owned = owned_items(*encoding, *item, *batch);
          }
        }
        return batch;
      },
      input.is_long());
}

std::unique_ptr<BatchStream> Encoder::read_items(bool pin_memory) const {
  return prefetched(item_batches(encoding_, pin_memory));
}

Graph Encoder::read_graph(const Input& input, const ReadOptions& options) const {
  const DataSpec& spec = encoding_->spec;
  TORCH_CHECK(spec.graph, "the data is not a graph");
  ChosenRows source(*encoding_, input, options);
  Rows nodes;
  while (std::optional<Rows> rows = source.next()) {
    encoding_->encode(*rows);
    nodes.append(*rows);
  }
  if (nodes.size == 0) {
    throw UserError(input.name(), ": has no nodes");
  }
  const Vocabulary& ids = source.parser().nodes();
  const Edges edges = options.edges.empty()
                          ? renumber_edges(*encoding_, ids, input.name())
                          : read_edges({options.edges}, spec.edge_format(), ids, options.encoding);
  return to_graph(std::move(nodes), edges, spec, options.labels);
}

std::string Encoder::place_of(int64_t row, const Input& input, const ReadOptions& options) const {
  ChosenRows source(*encoding_, input, options);
  while (const std::optional<Rows> rows =
             schema().has_graph ? source.next() : next_chosen(source)) {
    if (row < rows->size) {
      return rows->source.at(rows->lines[row]);
    }
    row -= rows->size;
  }
  return input.name();
}

struct Dataset::State {
  State(Cache rows, const Node& config)
      : cache(std::move(rows)),
        encoder(cache.encoding),
        hider(encoder.schema(), read_unseen_rates(config, cache.encoding->spec, cache.rows[0])) {
    if (encoder.schema().has_log) {
      log.emplace(cache.encoding, Contrast(config["loss"]), hider);
    }
  }

  Cache cache;
  Encoder encoder;
  IdHider hider;
  std::optional<LogTraining> log;
};

Dataset::Dataset(const Node& config, Task task, const std::optional<CacheOptions>& cache) {
  const Encoding* before = !cache           ? nullptr
                           : cache->learned ? cache->learned.get()
                                            : cache->former.get();
  DataSpec spec(config, task, before != nullptr && before->spec.spelling.is_format_1);
  if (!cache && spec.cache.empty()) {
    state_ =
        std::make_shared<State>(build_cache(std::move(spec), fs::temp_directory_path()), config);
    return;
  }
  CacheOptions options =
      cache ? *cache : CacheOptions{.fingerprint = data_fingerprint(config, task)};
  if (!spec.cache.empty()) {
    options.folder = spec.cache;
  }
  state_ = std::make_shared<State>(open_cache(std::move(spec), options), config);
}

const Encoder& Dataset::encoder() const { return state_->encoder; }

const std::vector<double>& Dataset::unseen_rates() const { return state_->hider.rates(); }

int64_t Dataset::rows(Split split) const { return state_->cache.rows[static_cast<size_t>(split)]; }

int64_t Dataset::rows_per_epoch() const {
  return state_->log ? state_->log->targets() : rows(Split::kTrain);
}

int64_t Dataset::batches_per_epoch(int64_t batch_size) const {
  return state_->log ? state_->log->batches(batch_size)
                     : (rows(Split::kTrain) - 1) / batch_size + 1;
}

std::unique_ptr<BatchStream> Dataset::stream(Split split, const StreamOptions& options) const {
  TORCH_CHECK(!schema().has_graph, "a graph has no batches");
  if (state_->log) {
    return prefetched(
        [state = state_, source = split == Split::kTrain
                                      ? state_->log->epoch(options)
                                      : held_out_batches(state_->cache.encoding, split, options)] {
          return source();
        });
  }
  const auto random =
      options.shuffle ? std::optional(Random(options.seed, options.epoch)) : std::nullopt;
  Batcher batcher(
      cached_windows(state_->cache, split, random, options.first_batch * options.batch_size,
                     {options.rank, options.world_size, options.batch_size}),
      options.batch_size);
  return prefetched([state = state_, options, batcher = std::move(batcher),
                     number = options.first_batch]() mutable -> std::optional<Batch> {
    std::optional<Rows> rows = batcher.next();
    if (!rows) {
      return std::nullopt;
    }
    Batch batch = to_batch(std::move(*rows), state->cache.encoding->spec, /*with_labels=*/true,
                           options.pin_memory);
    batch.whole_size = batcher.whole_size();
    if (options.hides_ids) {
      state->hider.hide(batch, batcher.places(), options.batch_seed(number++));
    }
    return batch;
  });
}

Graph Dataset::graph() const {
  TORCH_CHECK(schema().has_graph, "the data is not a graph");
  const Cache& cache = state_->cache;
  Rows nodes;
  for (const Cache::Chunk& chunk : cache.chunks[0]) {
    nodes.append(cache.read(chunk));
  }
  return to_graph(std::move(nodes), cache.encoding->edges, cache.encoding->spec,
                  /*with_labels=*/true);
}

std::optional<Batch> Dataset::with_hidden_ids(Batch nodes, const StreamOptions& options) const {
  if (!options.hides_ids || !state_->hider.hides_any()) {
    return std::nullopt;
  }
  for (FeatureValues& values : nodes.features) {
    values.ids = values.ids.defined() ? values.ids.clone() : values.ids;
  }
  state_->hider.hide(nodes, positions_between(0, nodes.size), options.batch_seed(0));
  return nodes;
}

Fingerprint data_fingerprint(const Node& config, Task task) {
  const DataSpec spec(config, task);
  Fingerprint digests;
  for (const auto& [key, paths] : data_paths(config)) {
    try {
      digests[key] = digest_files(paths);
      if (key != config["data"]["graph"]["edges"].path()) {
        digests[key] += digest_partitions(paths, spec.files,
                                          column_requests(spec, {.role = FileRole::kTraining}));
      }
    } catch (const UserError& error) {
      throw UserError(key, ": ", error.what());
    }
  }
  return digests;
}

}  // namespace sparseloom::training
