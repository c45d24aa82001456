// Learning an Encoding from parsed rows.
#pragma once

#include "training/data/parser.h"
#include "training/data/statistics.h"

namespace sparseloom::training {

/// Sees all rows of the training files through observe(), and after finish() through renumber().
class Learner {
 public:
  /// With a `former` encoding of the same features, its ids keep their rows, its histories go on,
  /// and the rest stays as it was.
  Learner(Encoding& encoding, const Encoding* former);

  void observe(const Rows& rows);
  /// The same for the users or the items of a log, each of which is in so many training rows.
  void observe(const Rows& rows, Side side, std::span<const int64_t> counts);
  /// Fills in the encoding.
  void finish(Sightings sightings);
  /// Turns the numbers that ids and classes had as sightings into table rows and final classes.
  void renumber(Rows& rows) const;

 private:
  void observe_feature(size_t index, const Rows& rows, std::span<const int32_t> positions,
                       std::span<const int64_t> repeats = {});
  void observe_owners(size_t index, const Rows& rows);
  void keep_pretrained_ids(size_t table, Vocabulary& seen);
  void finish_table(size_t table);
  void finish_feature(size_t index);
  void finish_events(size_t index);
  void finish_labels();
  bool has_vocabulary(const FeatureSpec& feature) const;

  Encoding& encoding_;
  const Encoding* former_;
  const DataSpec& spec_;
  Sightings sightings_;
  std::map<Side, int64_t> observed_;  ///< rows
  /// For each table and sighted id: its count, and after finish() its row.
  std::vector<std::vector<int32_t>> ids_;
  /// For each table, how many of the first ids need no visit to `ids_`, which misses the cache:
  /// they have been counted enough, and after finish() each one's row is itself plus one.
  std::vector<int32_t> frequent_ids_;
  std::vector<std::vector<Moments>> moments_;
  std::vector<Quantiles> quantiles_;
  std::vector<int64_t> class_counts_;
  std::vector<int64_t> held_out_counts_;
  std::vector<int32_t> class_numbers_;
  Moments label_moments_;
};

}  // namespace sparseloom::training
