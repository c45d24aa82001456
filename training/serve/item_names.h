#pragma once

#include "training/data/dataset.h"
#include "training/data/id_reader.h"

namespace sparseloom::training {

/// Between the ids of a retrieval model's items and their numbers.
class ItemNames {
 public:
  /// `feature` is that of the items, unless they are a log's.
  ItemNames(const Encoder& encoder, std::optional<size_t> feature);

  /// What a file may call its column of items.
  Texts columns() const;
  std::string id(int32_t item) const;
  std::vector<int32_t> find(const Texts& ids) const;
  /// The number of every id that the run does not have.
  int32_t unknown() const;

 private:
  Encoder encoder_;
  const FeatureSpec* feature_;
};

}  // namespace sparseloom::training
