#include "training/data/log/batch_builder.h"

#include "training/data/log/spec.h"
#include "training/data/tensors.h"

namespace sparseloom::training {

LogBatchBuilder::LogBatchBuilder(std::shared_ptr<const Encoding> encoding, bool pinned,
                                 bool may_repeat)
    : encoding_(std::move(encoding)),
      is_ordered_(encoding_->schema.sequence_length > 0),
      pinned_(pinned),
      may_repeat_(may_repeat),
      slots_(encoding_->log->items.nobody() + 1, -1) {}

int32_t LogBatchBuilder::slot_of(int32_t item) {
  if (slots_[item] < 0) {
    slots_[item] = static_cast<int32_t>(parts_.items.size());
    parts_.items.push_back(item);
  }
  return slots_[item];
}

void LogBatchBuilder::add_negative(int32_t item, double correction) {
  slot_of(item);
  parts_.corrections.push_back(static_cast<float>(correction));
}

void LogBatchBuilder::push(int32_t item) {
  history_.push_back(slot_of(item));
  if (is_ordered_) {
    const auto token = static_cast<int32_t>(parts_.tokens.size());
    parts_.tokens.push_back(history_.back());
    for (auto distance = static_cast<int32_t>(history_.size()); distance-- > 0;) {
      parts_.earlier.items.push_back(token - distance);
      parts_.distances.push_back(distance);
    }
    parts_.earlier.close();
  }
}

void LogBatchBuilder::mask(Items slots) {
  const int64_t negatives = std::ssize(parts_.corrections);
  for (const int32_t slot : slots) {
    if (slot < negatives) {
      parts_.masked.push_back(std::ssize(parts_.users) * negatives + slot);
    }
  }
}

void LogBatchBuilder::close_query(int32_t user, Items targets) {
  if (is_ordered_ && !history_.empty()) {
    parts_.latest.items.push_back(static_cast<int32_t>(parts_.tokens.size()) - 1);
  }
  parts_.latest.close();

  std::ranges::sort(history_);
  const float share = 1.0F / static_cast<float>(std::max<size_t>(history_.size(), 1));
  for (size_t i = 0; i < history_.size(); ++i) {
    if (i > 0 && history_[i] == history_[i - 1]) {
      parts_.shares.back() += share;
    } else {
      parts_.history.items.push_back(history_[i]);
      parts_.shares.push_back(share);
    }
  }
  parts_.history.close();
  for (const int32_t item : targets) {
    parts_.targets.items.push_back(slot_of(item));
  }
  parts_.targets.close_as_set();

  mask(parts_.targets[std::ssize(parts_.users)]);
  if (!may_repeat_) {
    mask(history_);
  }
  parts_.users.push_back(user);
}

void LogBatchBuilder::add_query(int32_t user, Items history, Items targets, bool as_new) {
  if (as_new) {
    parts_.new_users.push_back(std::ssize(parts_.users));
  }
  history_.clear();
  for (const int32_t item : history) {
    push(item);
  }
  close_query(user, targets);
}

void LogBatchBuilder::add_sequence(int32_t user, Items items) {
  history_.clear();
  for (size_t next = 1; next < items.size(); ++next) {
    push(items[next - 1]);
    close_query(user, items.subspan(next, 1));
  }
}

Batch LogBatchBuilder::finish(const IdHider* hider, uint64_t seed) {
  const Parts parts = std::exchange(parts_, {});
  for (const int32_t item : parts.items) {
    slots_[item] = -1;
  }
  const auto indices = [&](const auto& values) { return to_tensor<int64_t>(values, pinned_); };
  const auto matrix = [&](const ItemLists& rows) {
    return SparseRows{indices(rows.offsets), indices(rows.items)};
  };
  Batch batch{.size = std::ssize(parts.users)};
  batch.log = {.queries = batch.size,
               .slots = std::ssize(parts.items),
               .history = matrix(parts.history),
               .history_shares = to_tensor<float>(parts.shares, pinned_),
               .targets = matrix(parts.targets),
               .tokens = indices(parts.tokens),
               .earlier = matrix(parts.earlier),
               .distances = indices(parts.distances),
               .latest = matrix(parts.latest),
               .corrections = to_tensor<float>(parts.corrections, pinned_),
               .masked = indices(parts.masked)};

  const DataSpec& spec = encoding_->spec;
  Rows users = encoding_->log->users.features.select(parts.users);
  const Rows items = encoding_->log->items.features.select(parts.items);
  for (size_t i = 0; i < spec.features.size(); ++i) {
    const FeatureSpec& feature = spec.features[i];
    const bool is_of_users = feature.info.side == Side::kUser;
    if (is_of_users && is_own_id(feature, spec.log.value())) {
      for (const int64_t query : parts.new_users) {
        users.features[i].ids[query] = 0;
      }
    }
    const Rows& rows = is_of_users ? users : items;
    batch.features.push_back(to_values(rows.features[i], rows.size, feature, pinned_));
  }
  if (hider != nullptr) {
    hider->hide(batch, parts.users, seed, Side::kUser);
    hider->hide(batch, parts.items, seed, Side::kItem);
  }
  return batch;
}

}  // namespace sparseloom::training
