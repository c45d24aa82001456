// The encoded rows, on disk.
#pragma once

#include "training/data/cache_options.h"
#include "training/data/encoding.h"

namespace sparseloom::training {

struct Cache {
  static constexpr int64_t kChunkRows = 1024;

  /// Consecutive rows of one split. Small, so that a shuffle buffer mixes many parts of a file.
  struct Chunk {
    RecordFile::Place place;
    int64_t rows = 0;
  };

  RecordFile file;
  std::shared_ptr<const Encoding> encoding;
  /// By Split. All the nodes of a graph are under kTrain, and keep their Rows::splits. A log has
  /// none, since its rows are a part of the encoding.
  std::vector<std::vector<Chunk>> chunks = std::vector<std::vector<Chunk>>(3);
  std::array<int64_t, 3> rows = {};

  Rows read(const Chunk& chunk) const;
};

/// Reads the files, learns the encoding unless it is given, and writes the rows to a new file in
/// `folder`.
Cache build_cache(DataSpec spec, const std::filesystem::path& folder,
                  const Encoding* learned = nullptr, const Encoding* former = nullptr);

/// The cache in the folder if it is whole and was made from the same data and spec, else a new one.
Cache open_cache(DataSpec spec, const CacheOptions& options);

}  // namespace sparseloom::training
