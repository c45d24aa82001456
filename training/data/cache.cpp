// The text is parsed once, into a temporary file. The encoding is learned from the training rows,
// and a pass over that file applies it.
#include "training/data/cache.h"

#include "training/data/graph.h"
#include "training/data/held_out_files.h"
#include "training/data/learner.h"
#include "training/data/log/learn.h"
#include "training/data/splitter.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

std::string digest_pretrained(const DataSpec& spec) {
  std::string digest;
  for (const TableSpec& table : spec.tables) {
    try {
      digest += table.pretrained.empty() ? "-" : digest_files({table.pretrained});
    } catch (const UserError& error) {
      throw UserError("tables.", table.name, ".pretrained: ", error.what());
    }
  }
  return digest;
}

/// An id feature whose column holds lists is a bag.
void find_list_columns(DataSpec& spec, Side side) {
  std::vector<FeatureSpec*> features;
  std::vector<ColumnRequest> requests;
  for (FeatureSpec& feature : spec.features) {
    if (feature.info.side == side &&
        !(spec.log && feature.columns[0] == spec.log->of(side).column)) {
      features.push_back(&feature);
      requests.push_back({feature.columns[0], feature.path});
    }
  }
  if (features.empty()) {
    return;
  }
  const auto block = (side == Side::kRow ? TableReader(spec.splits[0].files, spec.files, requests)
                                         : TableReader(spec.log.value().of(side).files,
                                                       spec.other_file_options(), requests))
                         .next();
  for (size_t i = 0; block && i < requests.size(); ++i) {
    if (features[i]->type == FeatureType::kId && block->columns[i].is_list) {
      features[i]->info.kind = FeatureKind::kBag;
    }
  }
}

/// Sorts encoded rows into the chunks of their splits.
class ChunkWriter {
 public:
  explicit ChunkWriter(Cache& cache) : cache_(cache) {}

  void add(Rows rows) {
    const std::vector<Split> splits = rows.splits;
    const bool is_graph = cache_.encoding->spec.graph.has_value();
    if (!is_graph) {
      rows.splits.clear();
    }
    for (size_t split = 0; split < pending_.size(); ++split) {
      const auto positions = positions_where(
          rows.size, [&](int32_t row) { return splits[row] == static_cast<Split>(split); });
      cache_.rows[split] += std::ssize(positions);
      if (!is_graph) {
        add(rows, positions, split);
      }
    }
    if (is_graph) {
      add(rows, positions_between(0, rows.size), 0);
    }
  }

  void finish() {
    for (size_t split = 0; split < pending_.size(); ++split) {
      flush(split);
    }
  }

 private:
  void add(const Rows& rows, std::span<const int32_t> positions, size_t split) {
    while (!positions.empty()) {
      const size_t count =
          std::min<size_t>(positions.size(), Cache::kChunkRows - pending_[split].size);
      pending_[split].append(rows, positions.first(count));
      positions = positions.subspan(count);
      if (pending_[split].size == Cache::kChunkRows) {
        flush(split);
      }
    }
  }

  void flush(size_t split) {
    if (Rows& rows = pending_[split]; rows.size > 0) {
      cache_.chunks[split].push_back({cache_.file.append(rows), rows.size});
      rows.clear();
    }
  }

  Cache& cache_;
  std::array<Rows, 3> pending_;
};

/// The training files, parsed but not yet encoded.
class ParsedRows {
 public:
  /// Shows all rows to `learner`, which takes a pass of its own if splits are yet to be drawn.
  ParsedRows(Encoding& encoding, Sightings& sightings, Learner& learner, const fs::path& folder)
      : file_(RecordFile::create(folder)), splitter_(encoding.spec) {
    RowParser parser(encoding, encoding.spec.splits[0].files,
                     {.role = FileRole::kTraining, .sightings = &sightings});
    for (Prefetcher<Rows> blocks([&] { return parser.next(); }); const auto rows = blocks.next();) {
      splitter_.count(*rows);
      places_.push_back(file_.append(*rows));
      if (!splitter_.holds_out_rows()) {
        learner.observe(*rows);
      }
    }
    splitter_.plan();
    encoding.nodes = std::move(parser.nodes());
    encoding.conventions = parser.quantities().conventions();
    encoding.clock = parser.quantities().clock();
    if (splitter_.holds_out_rows()) {
      for (auto again = blocks([](Rows&) {}, /*is_last_pass=*/false);
           const auto rows = again.next();) {
        learner.observe(*rows);
      }
    }
  }

  /// The blocks of rows, with their splits assigned and `prepare` applied on another thread. The
  /// last pass frees the file as it goes.
  Prefetcher<Rows> blocks(std::function<void(Rows&)> prepare, bool is_last_pass) const {
    return Prefetcher<Rows>([this, is_last_pass, prepare = std::move(prepare), splitter = splitter_,
                             next = size_t{0}]() mutable {
      std::optional<Rows> rows;
      if (next < places_.size()) {
        const RecordFile::Place& place = places_[next++];
        file_.read(place, rows.emplace());
        if (is_last_pass && next % kBlocksPerDiscard == 0) {
          file_.discard_up_to(place);
        }
        splitter.assign(*rows);
        prepare(*rows);
      }
      return rows;
    });
  }

 private:
  static constexpr size_t kBlocksPerDiscard = 16;

  RecordFile file_;
  Splitter splitter_;
  std::vector<RecordFile::Place> places_;
};

void add_training_files(Encoding& encoding, const Encoding* former, ChunkWriter& writer,
                        const fs::path& folder) {
  Sightings sightings{std::vector<Vocabulary>(encoding.spec.tables.size()),
                      ClassFinder(encoding.spec.label.task)};
  Learner learner(encoding, former);
  const ParsedRows parsed(encoding, sightings, learner, folder);
  if (encoding.spec.graph) {
    encoding.edges =
        read_edges(encoding.spec.graph->edges, encoding.spec.edge_format(), encoding.nodes);
  }
  learner.finish(std::move(sightings));
  encoding.set_identity();
  const auto encode = [&](Rows& rows) {
    learner.renumber(rows);
    encoding.encode(rows);
  };
  for (auto blocks = parsed.blocks(encode, /*is_last_pass=*/true); auto rows = blocks.next();) {
    writer.add(std::move(*rows));
  }
}

void add_learned_files(const Encoding& encoding, ChunkWriter& writer) {
  SplitRows parsed(encoding, encoding.spec.splits[0].files, {.role = FileRole::kTraining});
  while (std::optional<Rows> rows = parsed.next()) {
    encoding.encode(*rows);
    writer.add(std::move(*rows));
  }
}

void add_held_out_files(const Encoding& encoding, Split split, ChunkWriter& writer) {
  const std::vector<std::string>& files = encoding.spec.splits[static_cast<size_t>(split)].files;
  if (files.empty()) {
    return;
  }
  RowParser parser(encoding, files, {.role = FileRole::kHeldOut});
  std::optional<Rows> rows = parser.next();
  if (!rows) {
    throw UserError("data.", kSplitNames[static_cast<size_t>(split)], ": ", files[0],
                    " has no rows");
  }
  for (; rows; rows = parser.next()) {
    rows->splits.assign(rows->size, split);
    encoding.encode(*rows);
    writer.add(std::move(*rows));
  }
}

/// Throws UserError, saying why, if the file cannot be used. `key` may be only the end of its own.
Cache load_cache(const fs::path& path, const std::string& key) {
  Cache cache{RecordFile::open(path)};
  std::string stored_key;
  RecordFile::Place encoding;
  cache.file.read(cache.file.last(), stored_key, encoding, cache.chunks, cache.rows);
  if (!stored_key.ends_with(key)) {
    throw UserError("the data or its settings changed since ", path.string(), " was made");
  }
  cache.encoding = std::make_shared<Encoding>(Encoding::load(cache.file, encoding));
  return cache;
}

/// Finds damage while the cache can still be rebuilt.
Cache verified(Cache cache) {
  for (const auto& chunks : cache.chunks) {
    for (const Cache::Chunk& chunk : chunks) {
      cache.file.read_bytes(chunk.place);
    }
  }
  return cache;
}

}  // namespace

Rows Cache::read(const Chunk& chunk) const {
  Rows result;
  file.read(chunk.place, result);
  return result;
}

Cache build_cache(DataSpec spec, const fs::path& folder, const Encoding* learned,
                  const Encoding* former) {
  const auto encoding =
      learned != nullptr ? std::make_shared<Encoding>(*learned) : std::make_shared<Encoding>(spec);
  Cache cache{RecordFile::create(folder), encoding};
  ChunkWriter writer(cache);
  if (learned != nullptr) {
    for (size_t i = 0; i < spec.features.size(); ++i) {
      spec.features[i].info = learned->spec.features.at(i).info;
    }
    encoding->spec = std::move(spec);  // The files may have moved.
  } else {
    if (const auto& users = spec.possible_users; !users.empty()) {
      throw UserError("data.user: is needed, since the user could be ", quote(users[0]), " or ",
                      quote(users[1]), "; name the column, or set it to false if there is none");
    }
    check_held_out_files(spec);
    for (const Side side : {Side::kRow, Side::kUser, Side::kItem}) {
      find_list_columns(encoding->spec, side);
    }
    encoding->pretrained = digest_pretrained(spec);
    if (former != nullptr) {
      for (size_t i = 0; i < spec.features.size(); ++i) {
        encoding->spec.features[i].info.kind = former->spec.features.at(i).info.kind;
      }
      encoding->conventions = former->conventions;
      encoding->clock = former->clock;
      encoding->classes = former->classes;
      encoding->schema.classes = former->schema.classes;
      encoding->has_former = true;
    }
  }
  if (encoding->spec.log) {
    if (learned == nullptr) {
      learn_log(*encoding, former, folder);
    }
    cache.rows = encoding->log->rows;
    return cache;
  }
  if (learned != nullptr) {
    add_learned_files(*encoding, writer);
  } else {
    add_training_files(*encoding, former, writer, folder);
  }
  add_held_out_files(*encoding, Split::kValid, writer);
  add_held_out_files(*encoding, Split::kTest, writer);
  writer.finish();
  return cache;
}

Cache open_cache(DataSpec spec, const CacheOptions& options) {
  const auto& [folder, fingerprint, role, learned, former] = options;
  std::string digests;
  for (const auto& [name, digest] : fingerprint) {
    digests += concat(" ", name, "=", digest);
  }
  const std::string key = concat("1 ", static_cast<int>(spec.label.task), spec.settings, digests);
  const fs::path path = folder / "rows.cache";
  if (role == CacheRole::kReader) {
    try {
      return load_cache(path, digests);  // Only the writer knows the format of the run.
    } catch (const UserError& reason) {
      throw UserError(reason.what(), "; every rank must see the same folder ", folder.string());
    }
  }
  if (fs::exists(path)) {
    try {
      Cache cache = load_cache(path, key);
      const Encoding& stored = *cache.encoding;
      if (stored.spec.spelling.is_format_1 != spec.spelling.is_format_1 ||
          (learned ? stored.identity != learned->identity
                   : stored.pretrained != digest_pretrained(spec))) {
        throw UserError(path.string(), " was made for another run");
      }
      return verified(std::move(cache));
    } catch (const UserError& reason) {
      note(concat(reason.what(), "; rebuilding the cache"));
    }
  }
  fs::create_directories(folder);
  Cache cache = build_cache(std::move(spec), folder, learned.get(), former.get());
  cache.file.append(key, cache.encoding->save(cache.file), cache.chunks, cache.rows);
  cache.file.publish(path, /*durable=*/role == CacheRole::kWriter);
  return cache;
}

}  // namespace sparseloom::training
