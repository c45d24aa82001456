// Exact lists of the best items, in memory that does not grow with the catalogue.
#pragma once

#include <ATen/core/Tensor.h>

#include "training/data/item_lists.h"

namespace sparseloom::training {

/// The items that a model can rank.
struct Catalogue {
  at::Tensor vectors;               ///< float32, by item
  std::vector<int64_t> popularity;  ///< each item's training rows
  std::vector<int32_t> candidates;  ///< the items that may be in a list, in order
};

/// The best first. A list is short if too few items are left.
struct Ranking {
  ItemLists lists;
  std::vector<float> scores;  ///< like `lists.items`
};

class Ranker {
 public:
  explicit Ranker(Catalogue catalogue);

  const Catalogue& catalogue() const { return catalogue_; }

  /// By the dot product with each query. Each list of `left_out` is sorted.
  Ranking best(const at::Tensor& queries, const ItemLists& left_out, int64_t k) const;
  /// By training rows; a score is the item's share of them.
  Ranking most_popular(const ItemLists& left_out, int64_t k) const;
  /// The former, but the latter for strangers.
  Ranking best_or_popular(const at::Tensor& queries, const ItemLists& left_out,
                          const std::vector<bool>& is_stranger, int64_t k) const;

 private:
  void add_popular(std::span<const int32_t> left_out, int64_t k, Ranking& ranking) const;

  Catalogue catalogue_;
  at::Tensor candidates_;  // on the device
  std::vector<int32_t> by_popularity_;
  double total_popularity_;
};

}  // namespace sparseloom::training
