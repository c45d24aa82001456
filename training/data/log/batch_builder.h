// From users and their items to the tensors of a batch.
#pragma once

#include "training/data/encoding.h"
#include "training/data/unseen.h"

namespace sparseloom::training {

class LogBatchBuilder {
 public:
  using Items = std::span<const int32_t>;

  /// Unless `may_repeat`, a query's history is none of its negatives.
  LogBatchBuilder(std::shared_ptr<const Encoding> encoding, bool pinned, bool may_repeat = true);

  /// These come before any query.
  void add_negative(int32_t item, double correction);
  void add_item(int32_t item) { slot_of(item); }

  /// `as_new` hides the user's own id.
  void add_query(int32_t user, Items history, Items targets, bool as_new = false);
  /// A query for each item after the first, whose history is the items before it.
  void add_sequence(int32_t user, Items items);

  /// Starts on the next batch, too. Its size is that of its queries.
  Batch finish(const IdHider* hider = nullptr, uint64_t seed = 0);

 private:
  struct Parts {
    std::vector<int32_t> items;  // by slot
    std::vector<int32_t> users;  // by query
    std::vector<int64_t> new_users;
    ItemLists history, targets, earlier, latest;
    std::vector<float> shares, corrections;
    std::vector<int32_t> tokens, distances;
    std::vector<int64_t> masked;
  };

  int32_t slot_of(int32_t item);
  /// Makes the item the latest of the present history.
  void push(int32_t item);
  void close_query(int32_t user, Items targets);
  void mask(Items slots);

  std::shared_ptr<const Encoding> encoding_;
  bool is_ordered_;
  bool pinned_;
  bool may_repeat_;
  std::vector<int32_t> slots_;    // by item; -1 for none
  std::vector<int32_t> history_;  // the present one's slots
  Parts parts_;
};

}  // namespace sparseloom::training
