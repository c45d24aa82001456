#include "training/model/objectives/in_batch_softmax.h"

#include "training/config/layers.h"

namespace sparseloom::training {
namespace {

size_t find_feature(const Node& name, const Schema& schema) {
  Node::Names names;
  for (const FeatureInfo& feature : schema.features) {
    names.push_back(feature.name);
  }
  return std::ranges::find(names, name.choice(names)) - names.begin();
}

/// 1 for each row that counts, and 0 for the others.
at::Tensor positives(const Examples& examples, const at::Tensor& items) {
  return examples.batch.labels.defined() ? examples.batch.labels : at::ones_like(items, at::kFloat);
}

/// A feature's ids on the host, with a list for each row.
ItemLists lists_of(const FeatureValues& values) {
  return {
      to_vector<int64_t>(values.offsets.defined() ? values.offsets
                                                  : at::arange(values.ids.size(0) + 1, at::kLong)),
      to_vector<int32_t>(values.ids)};
}

Node checked_loss(const Node& config, const Schema& schema) {
  const Node loss = config["loss"];
  if (!loss.is_object()) {
    loss.fail(
        R"(must name the item's feature, as in {"type": "in_batch_softmax", "item": "movie"})");
  }
  if (schema.has_graph) {
    loss.fail("in_batch_softmax does not apply to a graph");
  }
  return loss.allow_keys({"type", "item", "exclude", "temperature", "k"});
}

}  // namespace

InBatchSoftmax::InBatchSoftmax(const Node& config, const Schema& schema, Model& model)
    : Retrieval(checked_loss(config, schema), model.ranks()),
      item_feature_(find_feature(config["loss"]["item"], schema)) {
  const Node loss = config["loss"];
  const FeatureInfo& item = schema.features[item_feature_];
  if (item.kind != FeatureKind::kId) {
    loss["item"].fail("must be a feature with one id for each row");
  }
  has_unseen_row_ = !schema.tables[item.table].hashed;
  const auto holds_items = [&](size_t feature) {
    return schema.features[feature].kind == FeatureKind::kBag &&
           schema.features[feature].table == item.table;
  };
  if (loss["exclude"]) {
    owned_features_ = excluded_features_ = {find_feature(loss["exclude"], schema)};
    if (!holds_items(excluded_features_[0])) {
      loss["exclude"].fail("must be a bag feature on the table of ", quote(item.name));
    }
  }

  const Node last = config["model"].elements().back();
  if (last["type"].text() != "dot") {
    last.fail("in_batch_softmax needs the last layer to be the dot of query and item");
  }
  const std::vector<Node> towers = last["inputs"].elements();
  towers_ = {model.find_part(towers[0]), model.find_part(towers[1])};
  const std::set<std::string> query_sources = sources_of(towers[0].text(), config["model"]);
  if (query_sources.contains(item.name)) {
    last["inputs"].fail("the first is the query, and must not depend on ", quote(item.name));
  }
  for (const std::string& name : sources_of(towers[1].text(), config["model"])) {
    if (!query_sources.contains(name)) {
      item_features_.push_back(name);
    }
  }
  for (size_t i = 0; i < schema.features.size() && !schema.is_format_1; ++i) {
    if (query_sources.contains(schema.features[i].name)) {
      query_features_.push_back(i);
      if (holds_items(i)) {
        owned_features_.push_back(i);
      }
    }
  }
  if (std::ranges::any_of(query_features_, [&](size_t i) {
        return schema.features[i].table < 0 || schema.tables[schema.features[i].table].hashed;
      })) {
    query_features_.clear();
  }

  const int64_t items = model.is_for_checking() ? 1 : schema.tables[item.table].rows;
  const int64_t width = tower(model.placeholder_output(), towers_[1]).size(1);
  item_vectors_ = model.add_buffer("item_vectors", at::zeros({items, width}, at::kFloat));
  item_counts_ = model.add_buffer("item_counts", at::zeros({items}, at::kLong));
  const bool counts_positives = !schema.classes.empty() && !schema.is_format_1;
  item_positives_ = counts_positives
                        ? model.add_buffer("item_positives", at::zeros({items}, at::kLong))
                        : item_counts_;
}

at::Tensor InBatchSoftmax::loss(const Output& output, const Examples& examples) const {
  const at::Tensor& items = examples.batch.features[item_feature_].ids;
  // Common items are drawn as negatives more often, and taking off their log-frequency undoes that.
  const at::Tensor correction = item_counts_.index_select(0, items).clamp_min(1).log();
  at::Tensor logits =
      at::mm(tower(output, towers_[0]) / temperature(), tower(output, towers_[1]).t()) - correction;
  // Another row with the same item is no negative.
  logits.masked_fill_((items.unsqueeze(1) == items).fill_diagonal_(false), -INFINITY);
  const at::Tensor counted = positives(examples, items);
  return weighted_mean(
      -at::log_softmax(logits, 1).diagonal(),
      examples.batch.weights.defined() ? counted * examples.batch.weights : counted, examples);
}

void InBatchSoftmax::refresh(Model& model, const Splits& splits) {
  std::vector<int64_t> counts(item_counts_.size(0));
  item_positives_.zero_();
  const ExampleStream stream = splits.undivided_stream(Split::kTrain);
  while (const std::optional<Examples> examples = stream()) {
    const at::Tensor& items = examples->batch.features[item_feature_].ids;
    const std::vector<int64_t> ids = to_vector<int64_t>(items);
    item_positives_.index_add_(0, items, positives(*examples, items).to(at::kLong));
    std::vector<int64_t> first_rows;
    for (int64_t row = 0; row < std::ssize(ids); ++row) {
      if (counts[ids[row]]++ == 0) {
        first_rows.push_back(row);
      }
    }
    if (!first_rows.empty()) {
      const at::Tensor rows = at::tensor(first_rows, items.options());
      item_vectors_.index_copy_(0, items.index_select(0, rows),
                                tower(model.infer(*examples), towers_[1]).index_select(0, rows));
    }
  }
  if (has_unseen_row_) {
    counts[0] = 0;
  }
  item_counts_.copy_(at::tensor(counts));
}

Cells InBatchSoftmax::predictions(const Output& output) const {
  return to_vector<float>(output.value);
}

Catalogue InBatchSoftmax::catalogue(Model& /*model*/) const {
  Catalogue items{item_vectors_, to_vector<int64_t>(item_positives_),
                  to_vector<int32_t>(item_counts_.nonzero())};
  items.popularity[0] = has_unseen_row_ ? 0 : items.popularity[0];
  return items;
}

std::vector<bool> InBatchSoftmax::find_strangers(const Batch& batch) const {
  std::vector<bool> is_stranger(batch.size, !query_features_.empty());
  for (const size_t feature : query_features_) {
    const ItemLists ids = lists_of(batch.features[feature]);
    for (int64_t row = 0; row < batch.size; ++row) {
      is_stranger[row] = is_stranger[row] && std::ranges::all_of(ids[row], std::logical_not());
    }
  }
  return is_stranger;
}

Customers InBatchSoftmax::customers(const Output& output, const Examples& examples, Use use) const {
  const Batch& batch = examples.batch;
  std::vector<ItemLists> owned;
  for (const size_t feature : use == Use::kServing ? owned_features_ : excluded_features_) {
    owned.push_back(lists_of(batch.features[feature]));
  }
  if (batch.audience.owned.size() > 0) {
    owned.push_back(batch.audience.owned);
  }
  const at::Tensor& ids = batch.features[item_feature_].ids;
  const std::vector<int32_t> items = to_vector<int32_t>(ids);
  const std::vector<float> counted = to_vector<float>(positives(examples, ids));
  Customers asked{.vectors = tower(output, towers_[0]), .is_stranger = find_strangers(batch)};
  for (int64_t row = 0; row < batch.size; ++row) {
    for (const ItemLists& lists : owned) {
      asked.left_out.extend(lists[row]);
    }
    asked.left_out.close_as_set();
    asked.wanted.extend(std::span(items).subspan(row, counted[row] > 0 ? 1 : 0));
    asked.wanted.close();
  }
  return asked;
}

}  // namespace sparseloom::training
