// What is learned from the training rows.
#pragma once

#include "training/data/log/log.h"
#include "training/data/rows.h"
#include "training/data/spec.h"
#include "training/data/vocabulary.h"
#include "training/io/storage/hash.h"
#include "training/io/storage/record_file.h"

namespace sparseloom::training {

/// How events know a user; 0 for a missing one.
inline uint64_t user_key(std::string_view id) { return id.empty() ? 0 : hash_bytes(id); }

struct FeatureEncoding {
  struct Scale {
    double mean = 0;
    double stddev = 1;
  };

  /// A training row, as a history remembers it.
  struct Event {
    uint64_t user;
    double time;
    int32_t order;  ///< in the file, to break ties
    int32_t item;

    friend auto operator<=>(const Event&, const Event&) = default;
  };

  std::vector<Scale> scales;         ///< numbers: one for each column
  std::vector<double> boundaries;    ///< buckets
  std::vector<int32_t> bucket_rows;  ///< buckets: the table's row for each, then for no value
  std::vector<Event> events;         ///< a feature with a user: sorted

  void fields(auto& archive) { archive(scales, boundaries, bucket_rows, events); }
};

/// Edges between nodes, which are numbered by their position in the node file.
struct Edges {
  std::vector<int32_t> sources;
  std::vector<int32_t> targets;
  std::vector<float> weights;

  void fields(auto& archive) { archive(sources, targets, weights); }
};

struct Encoding {
  explicit Encoding(DataSpec data_spec);

  DataSpec spec;
  Schema schema;
  /// For each table. An id's row is its index plus 1, so that an unknown id gets row 0.
  std::vector<Vocabulary> vocabularies;
  std::vector<FeatureEncoding> features;
  Vocabulary classes;
  Vocabulary nodes;
  Edges edges;
  std::shared_ptr<const Log> log;
  Conventions conventions;
  Clock clock;
  /// For each feature of numbers, the columns in which no training row lacked one.
  std::vector<std::vector<int32_t>> always_present;
  /// A digest of the pretrained files, whose ids are in the vocabularies.
  std::string pretrained;
  /// While it is learned: whether it starts with the conventions and the clock of another.
  bool has_former = false;
  /// Equal for encodings that give a model the same inputs.
  uint64_t identity = 0;

  /// The table's row for each id.
  std::vector<int32_t> rows_of(int64_t table, std::span<const std::string_view> ids) const;

  /// Finishes parsed rows: scales numbers, finds their buckets, and looks up histories.
  void encode(Rows& rows, Side side = Side::kRow) const;

  /// Brings the schema up to date with the rest.
  void describe();
  /// Ends the learning.
  void set_identity();

  RecordFile::Place save(RecordFile& file) const;
  static Encoding load(const RecordFile& file, const RecordFile::Place& place);
};

}  // namespace sparseloom::training
