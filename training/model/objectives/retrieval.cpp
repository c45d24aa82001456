#include "training/model/objectives/retrieval.h"

#include <set>

#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kScoresAtOnce = 1 << 22;

size_t find_feature(const Node& name, const Schema& schema) {
  Node::Names names;
  for (const FeatureInfo& feature : schema.features) {
    names.push_back(feature.name);
  }
  return std::ranges::find(names, name.choice(names)) - names.begin();
}

/// `output` with every feature and layer that it depends on.
std::set<std::string> sources_of(const std::string& output, const std::vector<Node>& layers) {
  std::set<std::string> sources = {output};
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    if (sources.contains((*layer)["name"].text())) {
      const Node::Names inputs = (*layer)["inputs"].texts();
      sources.insert(inputs.begin(), inputs.end());
    }
  }
  return sources;
}

at::Tensor tower(const Output& output, size_t side) {
  return output.last_inputs[side].dense.flatten(1).to(at::kFloat);
}

/// 1 for each row that counts, and 0 for the others.
at::Tensor positives(const Examples& examples, const at::Tensor& items) {
  return examples.batch.labels.defined() ? examples.batch.labels : at::ones_like(items, at::kFloat);
}

}  // namespace

Retrieval::Retrieval(const Node& config, const Schema& schema, Model& model)
    : Objective(model.ranks()) {
  const Node loss = config["loss"];
  if (!loss.is_object()) {
    loss.fail(
        R"(must name the item's feature, as in {"type": "in_batch_softmax", "item": "movie"})");
  }
  if (schema.has_graph) {
    loss.fail("in_batch_softmax does not apply to a graph");
  }
  loss.allow_keys({"type", "item", "exclude", "temperature", "k"});
  temperature_ = loss["temperature"].number_or(1, 1e-6);
  k_ = loss["k"].integer_or(10, 1, 10'000);

  item_feature_ = find_feature(loss["item"], schema);
  const FeatureInfo& item = schema.features[item_feature_];
  if (item.kind != FeatureKind::kId) {
    loss["item"].fail("must be a feature with one id for each row");
  }
  item_table_ = item.table;
  has_unseen_row_ = !schema.tables[item.table].hashed;
  if (loss["exclude"]) {
    excluded_feature_ = find_feature(loss["exclude"], schema);
    const FeatureInfo& excluded = schema.features[*excluded_feature_];
    if (excluded.kind != FeatureKind::kBag || excluded.table != item.table) {
      loss["exclude"].fail("must be a bag feature on the table of ", quote(item.name));
    }
  }

  const std::vector<Node> layers = config["model"].elements();
  if (layers.back()["type"].text() != "dot") {
    layers.back().fail("in_batch_softmax needs the last layer to be the dot of query and item");
  }
  const Node::Names towers = layers.back()["inputs"].texts();
  const std::set<std::string> query_sources = sources_of(towers[0], layers);
  if (query_sources.contains(item.name)) {
    layers.back()["inputs"].fail("the first is the query, and must not depend on ",
                                 quote(item.name));
  }
  for (const std::string& name : sources_of(towers[1], layers)) {
    if (!query_sources.contains(name)) {
      item_features_.push_back(name);
    }
  }

  const int64_t items = model.is_for_checking() ? 1 : schema.tables[item.table].rows;
  const int64_t width = tower(model.placeholder_output(), 1).size(1);
  item_vectors_ = model.add_buffer("item_vectors", at::zeros({items, width}, at::kFloat));
  item_counts_ = model.add_buffer("item_counts", at::zeros({items}, at::kLong));
  const bool counts_positives = !schema.classes.empty() && !schema.is_format_1;
  item_positives_ = counts_positives
                        ? model.add_buffer("item_positives", at::zeros({items}, at::kLong))
                        : item_counts_;
}

at::Tensor Retrieval::loss(const Output& output, const Examples& examples) const {
  const at::Tensor& items = examples.batch.features[item_feature_].ids;
  // Common items are drawn as negatives more often, and taking off their log-frequency undoes that.
  const at::Tensor correction = item_counts_.index_select(0, items).clamp_min(1).log();
  at::Tensor logits = at::mm(tower(output, 0) / temperature_, tower(output, 1).t()) - correction;
  // Another row with the same item is no negative.
  logits.masked_fill_((items.unsqueeze(1) == items).fill_diagonal_(false), -INFINITY);
  const at::Tensor counted = positives(examples, items);
  return weighted_mean(
      -at::log_softmax(logits, 1).diagonal(),
      examples.batch.weights.defined() ? counted * examples.batch.weights : counted, examples);
}

void Retrieval::refresh(Model& model, const Splits& splits) {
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
                                tower(model.infer(*examples), 1).index_select(0, rows));
    }
  }
  if (has_unseen_row_) {
    counts[0] = 0;
  }
  item_counts_.copy_(at::tensor(counts));
}

Retrieval::Ranking Retrieval::rank(const Examples& examples, int64_t k,
                                   c10::function_ref<at::Tensor(int64_t, int64_t)> score) const {
  const int64_t items = item_counts_.size(0);
  const int64_t step = std::max<int64_t>(kScoresAtOnce / items, 1);
  const at::Tensor is_no_candidate = item_counts_ == 0;
  std::vector<at::Tensor> best_scores;
  std::vector<at::Tensor> best_items;
  for (int64_t first = 0; first < examples.batch.size; first += step) {
    const int64_t last = std::min(first + step, examples.batch.size);
    at::Tensor scores = score(first, last).masked_fill(is_no_candidate, -INFINITY);
    if (excluded_feature_) {
      const FeatureValues& bags = examples.batch.features[*excluded_feature_];
      const at::Tensor offsets = bags.offsets.slice(0, first, last + 1);
      const at::Tensor ids =
          bags.ids.slice(0, offsets[0].item<int64_t>(), offsets[-1].item<int64_t>());
      scores.view(-1).index_fill_(0, at::repeat_interleave(offsets.diff()) * items + ids,
                                  -INFINITY);
    }
    const auto [values, indices] = scores.topk(std::min(k, items));
    best_scores.push_back(values);
    best_items.push_back(indices);
  }
  return {at::cat(best_scores), at::cat(best_items)};
}

Retrieval::Ranking Retrieval::recommend(const Output& output, const Examples& examples,
                                        int64_t k) const {
  const at::Tensor queries = tower(output, 0);
  return rank(examples, k, [&](int64_t first, int64_t last) {
    return at::mm(queries.slice(0, first, last), item_vectors_.t());
  });
}

std::vector<std::string> Retrieval::metric_names() const {
  return {concat("ndcg@", k_), concat("recall@", k_)};
}

Evaluation Retrieval::evaluate(Model& model, const ExampleStream& stream) const {
  double rows = 0;
  double hits = 0;
  double gain = 0;
  double popular_hits = 0;
  const at::Tensor popularity = item_positives_.to(at::kFloat);
  int64_t rows_before = 0;
  while (const std::optional<Examples> examples = stream()) {
    const Output output = model.infer(*examples);
    check_finite(output.value, std::exchange(rows_before, rows_before + examples->batch.size));
    if (examples->batch.size == 0) {
      continue;
    }
    const at::Tensor& items = examples->batch.features[item_feature_].ids;
    const at::Tensor counted = positives(*examples, items);
    const auto hits_by_place = [&](const Ranking& ranking) {
      const at::Tensor is_hit = (ranking.items == items.unsqueeze(1)) & ranking.scores.isfinite();
      return to_vector<double>((is_hit * counted.unsqueeze(1)).sum(0));
    };
    const auto ours = hits_by_place(recommend(output, *examples, k_));
    const auto popular = hits_by_place(rank(*examples, k_, [&](int64_t first, int64_t last) {
      return popularity.expand({last - first, -1});
    }));
    for (size_t place = 0; place < ours.size(); ++place) {
      hits += ours[place];
      gain += ours[place] / std::log2(place + 2);
      popular_hits += popular[place];
    }
    rows += counted.sum().item<double>();
  }
  ranks().sum({&rows, &hits, &gain, &popular_hits});
  if (rows == 0) {
    note("recall and NDCG are null, because no row is positive");
  }
  const auto mean = [&](double total) {
    return rows > 0 ? std::optional(total / rows) : std::nullopt;
  };
  return {.metrics = {{concat("recall@", k_), mean(hits)},
                      {concat("ndcg@", k_), mean(gain)},
                      {concat("popularity_recall@", k_), mean(popular_hits)}}};
}

Cells Retrieval::predictions(const Output& output) const { return to_vector<float>(output.value); }

}  // namespace sparseloom::training
