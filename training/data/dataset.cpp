// Where rows become tensors; nothing else here depends on torch.
#include "training/data/dataset.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "training/data/batcher.h"
#include "training/data/files/partitions.h"
#include "training/data/graph.h"
#include "training/data/parser.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

template <typename To, typename From>
at::Tensor to_tensor(const std::vector<From>& values, bool pinned) {
  at::Tensor tensor = at::empty({std::ssize(values)},
                                at::dtype(c10::CppTypeToScalarType<To>()).pinned_memory(pinned));
  std::ranges::transform(values, tensor.mutable_data_ptr<To>(),
                         [](From value) { return static_cast<To>(value); });
  return tensor;
}

Batch to_batch(Rows rows, const DataSpec& spec, bool with_labels, bool pinned) {
  Batch batch{.size = rows.size, .copied = std::move(rows.copied)};
  if (rows.size == 0) {
    rows.features.assign(spec.features.size(), {.offsets = {0}});
  }
  for (size_t i = 0; i < spec.features.size(); ++i) {
    const FeatureSpec& feature = spec.features[i];
    const Column& column = rows.features[i];
    FeatureValues& values = batch.features.emplace_back();
    if (feature.info.kind == FeatureKind::kNumbers) {
      values.numbers =
          to_tensor<float>(column.numbers, pinned).view({rows.size, feature.info.width});
      continue;
    }
    values.ids = to_tensor<int64_t>(column.ids, pinned);
    if (feature.info.kind == FeatureKind::kBag) {
      values.offsets = to_tensor<int64_t>(column.offsets, pinned);
    }
    if (!feature.weights_column.empty() || !feature.weight_separator.empty()) {
      values.weights = to_tensor<float>(column.weights, pinned);
    }
  }
  if (with_labels && !spec.label.column.empty()) {
    std::ranges::replace_if(rows.labels, [](double label) { return std::isnan(label); }, 0.0);
    batch.labels = spec.label.task == Task::kMulticlass ? to_tensor<int64_t>(rows.labels, pinned)
                                                        : to_tensor<float>(rows.labels, pinned);
  }
  if (with_labels && !spec.weight_column.empty()) {
    batch.weights = to_tensor<float>(rows.weights, pinned);
  }
  return batch;
}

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

class PrefetchedBatches final : public BatchStream {
 public:
  explicit PrefetchedBatches(std::function<std::optional<Batch>()> produce)
      : batches_(std::move(produce)) {}

  std::optional<Batch> next() override { return batches_.next(); }

 private:
  Prefetcher<Batch> batches_;
};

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

std::string Encoder::id(int64_t table, int64_t row) const {
  const TableInfo& info = schema().tables.at(table);
  TORCH_CHECK(row >= 0 && row < info.rows, "table ", info.name, " has no row ", row);
  if (info.hashed) {
    return std::to_string(row);
  }
  return std::string(row == 0 ? "<unseen>" : encoding_->vocabularies[table][row - 1]);
}

std::unique_ptr<BatchStream> Encoder::read(const std::string& path,
                                           const ReadOptions& options) const {
  const auto parser = std::make_shared<RowParser>(
      *encoding_, std::vector{path},
      ParseOptions{options.labels, options.copy_columns, nullptr, options.optional_features});
  const auto windows = [encoding = encoding_, parser](Window& window) {
    std::optional<Rows> rows = parser->next();
    if (rows) {
      encoding->encode(*rows);
      window.order = positions_between(0, rows->size);
      window.rows = std::move(*rows);
    }
    return rows.has_value();
  };
  return std::make_unique<PrefetchedBatches>(
      [encoding = encoding_, options, batcher = Batcher(windows, options.batch_size)]() mutable {
        std::optional<Batch> batch;
        if (std::optional<Rows> rows = batcher.next()) {
          batch = to_batch(std::move(*rows), encoding->spec, options.labels, options.pin_memory);
        }
        return batch;
      });
}

Graph Encoder::read_graph(const std::string& path, const ReadOptions& options) const {
  const DataSpec& spec = encoding_->spec;
  TORCH_CHECK(spec.graph, "the data is not a graph");
  RowParser parser(*encoding_, {path}, {options.labels, options.copy_columns});
  Rows nodes;
  while (std::optional<Rows> rows = parser.next()) {
    encoding_->encode(*rows);
    nodes.append(*rows);
  }
  if (nodes.size == 0) {
    throw UserError(path, ": has no nodes");
  }
  const Edges edges = options.edges.empty() ? renumber_edges(*encoding_, parser.nodes(), path)
                                            : read_edges({options.edges}, spec, parser.nodes());
  return to_graph(std::move(nodes), edges, spec, options.labels);
}

struct Dataset::State {
  explicit State(Cache rows) : cache(std::move(rows)), encoder(cache.encoding) {}

  Cache cache;
  Encoder encoder;
};

Dataset::Dataset(const Node& config, Task task, const std::optional<CacheOptions>& cache) {
  DataSpec spec(config, task);
  if (!cache && spec.cache.empty()) {
    state_ = std::make_shared<State>(build_cache(std::move(spec), fs::temp_directory_path()));
    return;
  }
  CacheOptions options =
      cache ? *cache : CacheOptions{.fingerprint = data_fingerprint(config, task)};
  if (!spec.cache.empty()) {
    options.folder = spec.cache;
  }
  state_ = std::make_shared<State>(open_cache(std::move(spec), options));
}

const Encoder& Dataset::encoder() const { return state_->encoder; }

int64_t Dataset::rows(Split split) const { return state_->cache.rows[static_cast<size_t>(split)]; }

std::unique_ptr<BatchStream> Dataset::stream(Split split, const StreamOptions& options) const {
  TORCH_CHECK(!schema().has_graph, "a graph has no batches");
  const auto random =
      options.shuffle ? std::optional(Random(options.seed, options.epoch)) : std::nullopt;
  Batcher batcher(
      cached_windows(state_->cache, split, random, options.first_batch * options.batch_size,
                     {options.rank, options.world_size, options.batch_size}),
      options.batch_size);
  return std::make_unique<PrefetchedBatches>(
      [state = state_, options, batcher = std::move(batcher)]() mutable -> std::optional<Batch> {
        std::optional<Rows> rows = batcher.next();
        if (!rows) {
          return std::nullopt;
        }
        Batch batch = to_batch(std::move(*rows), state->cache.encoding->spec, /*with_labels=*/true,
                               options.pin_memory);
        batch.whole_size = batcher.whole_size();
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

Fingerprint data_fingerprint(const Node& config, Task task) {
  const DataSpec spec(config, task);
  Fingerprint digests;
  for (const auto& [key, paths] : data_paths(config)) {
    try {
      digests[key] = digest_files(paths);
      if (key != config["data"]["graph"]["edges"].path()) {
        digests[key] += digest_partitions(paths, spec.files, column_requests(spec, {}));
      }
    } catch (const UserError& error) {
      throw UserError(key, ": ", error.what());
    }
  }
  return digests;
}

}  // namespace sparseloom::training
