#include "training/serve/item_names.h"

#include "training/data/encoding.h"

namespace sparseloom::training {

ItemNames::ItemNames(const Encoder& encoder, std::optional<size_t> feature)
    : encoder_(encoder),
      feature_(feature ? &encoder.encoding()->spec.features[*feature] : nullptr) {}

Texts ItemNames::columns() const {
  if (feature_ != nullptr) {
    return {feature_->columns[0], "item"};
  }
  const PartySpec& items = encoder_.encoding()->spec.log.value().items;
  return {items.column, items.key, "item"};
}

std::string ItemNames::id(int32_t item) const {
  return feature_ != nullptr ? encoder_.id(feature_->info.table, item)
                             : std::string(encoder_.encoding()->log->items.ids[item]);
}

std::vector<int32_t> ItemNames::find(const Texts& ids) const {
  if (feature_ != nullptr) {
    return encoder_.rows_of(feature_->info.table,
                            std::vector<std::string_view>(ids.begin(), ids.end()));
  }
  std::vector<int32_t> items(ids.size());
  std::ranges::transform(ids, items.begin(), [&](const std::string& id) {
    return encoder_.encoding()->log->items.find(id);
  });
  return items;
}

int32_t ItemNames::unknown() const {
  return feature_ != nullptr ? 0 : encoder_.encoding()->log->items.nobody();
}

}  // namespace sparseloom::training
