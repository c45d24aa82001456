#include "training/data/owners.h"

#include <algorithm>
#include <functional>

#include "training/config/layers.h"

namespace sparseloom::training {
namespace {

bool is_named_as_user(const std::string& column) {
  return std::ranges::any_of(
      std::array{"user", "userid", "uid", "customer", "customerid", "member", "memberid"},
      [name = loose_name(column)](const char* word) { return name == word; });
}

/// The user of a history, or else the query's ids, of which one with a user's name comes first.
std::vector<std::string> user_columns(const Node& model, const DataSpec& spec, int64_t item_table) {
  const std::vector<Node> layers = model.elements();
  const Node::Names towers = layers.empty() ? Node::Names() : layers.back()["inputs"].texts();
  const auto query = towers.empty() ? std::set<std::string>() : sources_of(towers[0], model);
  std::vector<std::string> columns;
  for (const FeatureSpec& feature : spec.features) {
    if (!query.contains(feature.info.name)) {
      continue;
    }
    if (feature.type == FeatureType::kHistory) {
      return {feature.user_column};
    }
    if (feature.type == FeatureType::kId && feature.info.table != item_table &&
        std::ranges::count(columns, feature.columns[0]) == 0) {
      columns.push_back(feature.columns[0]);
    }
  }
  if (std::ranges::any_of(columns, is_named_as_user)) {
    std::erase_if(columns, std::not_fn(is_named_as_user));
  }
  return columns;
}

}  // namespace

void find_owner(const Node& config, DataSpec& spec) {
  const Node user = config["data"]["user"];
  const std::string name = config["loss"].is_object() ? config["loss"]["item"].text_or("") : "";
  const auto item = std::ranges::find(spec.features, name, [](auto& f) { return f.info.name; });
  if (item == spec.features.end() || item->type != FeatureType::kId) {
    if (user.is_text()) {
      user.fail("needs the loss in_batch_softmax, with an id feature as its item");
    }
  } else if (user.is_text()) {
    item->user_column = filled_text_or(user);
  } else if (user.boolean_or(true)) {
    auto columns = user_columns(config["model"], spec, item->info.table);
    if (columns.size() == 1) {
      item->user_column = columns[0];
    } else {
      spec.possible_users = std::move(columns);
    }
  }
}

const FeatureSpec* owned_feature(const DataSpec& spec) {
  const auto found = std::ranges::find_if(spec.features, [](const FeatureSpec& feature) {
    return feature.type == FeatureType::kId && !feature.user_column.empty();
  });
  return found == spec.features.end() ? nullptr : &*found;
}

}  // namespace sparseloom::training
