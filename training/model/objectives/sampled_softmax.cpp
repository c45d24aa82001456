#include "training/model/objectives/sampled_softmax.h"

#include <torch/csrc/autograd/custom_function.h>

#include "training/config/layers.h"
#include "training/data/encoding.h"

namespace sparseloom::training {
namespace {

/// Far below any score, yet finite, so that a query with no negatives has a loss of 0.
constexpr double kNoScore = -1e30;

/// `logsumexp(queries @ negatives.T + corrections)` without the masked places. Torch's own would
/// keep the scores, and go over them three more times in backward.
struct LogPartition : torch::autograd::Function<LogPartition> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& queries,
                            const at::Tensor& negatives, const at::Tensor& corrections,
                            const at::Tensor& masked) {
    at::Tensor terms = at::addmm(corrections, queries, negatives.t());
    terms.view(-1).index_fill_(0, masked, kNoScore);
    const at::Tensor top = terms.amax(1, /*keepdim=*/true);
    const at::Tensor total = terms.sub_(top).exp_().sum(1, /*keepdim=*/true);
    context->save_for_backward({queries, negatives, terms, total});
    return top + total.log();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto saved = context->get_saved_variables();
    const auto& [queries, negatives, terms] = std::tie(saved[0], saved[1], saved[2]);
    const at::Tensor scale = gradients[0] / saved[3];
    return {at::mm(terms, negatives) * scale, at::mm(terms.t(), queries * scale), {}, {}};
  }
};

Node loss_with_towers(const Node& config) {
  Node loss = config["loss"];
  if (!loss.is_object()) {
    loss.fail(R"(must name the layers that give the vectors, as in )",
              R"({"type": "sampled_softmax", "query": "taste", "item": "item"})");
  }
  return loss;
}

}  // namespace

SampledSoftmax::SampledSoftmax(const Node& config, Encoder encoder, Model& model)
    : Retrieval(loss_with_towers(config), model.ranks()),
      encoder_(std::move(encoder)),
      device_(model.placeholder_output().value.device()),
      query_(model.find_part(config["loss"]["query"])),
      item_(model.find_part(config["loss"]["item"])),
      includes_seen_(config["loss"]["include_seen"].boolean_or(false)) {
  const Node loss = config["loss"];
  if (includes_seen_ && encoder_.schema().sequence_length == 0) {
    loss["include_seen"].fail(
        "needs a log with an order, since a set has no repeats to learn from");
  }
  const auto query_sources = sources_of(loss["query"].text(), config["model"]);
  const auto item_sources = sources_of(loss["item"].text(), config["model"]);
  reads_history_ = query_sources.contains("history");
  for (const FeatureInfo& feature : encoder_.schema().features) {
    reads_user_ |= feature.side == Side::kUser && query_sources.contains(feature.name);
  }
  const Output& shapes = model.placeholder_output();
  const auto has_rows = [&](size_t part, int64_t rows) {
    return shapes.values[part].kind() == Kind::kDense && shapes.values[part].dense.size(0) == rows;
  };
  if (!has_rows(query_, kPlaceholderRows)) {
    loss["query"].fail(R"(must have a vector for each user, from features of users or "history")");
  }
  if (!has_rows(item_, kPlaceholderItems) || item_sources.contains("history")) {
    loss["item"].fail("must have a vector for each item, from features of items alone");
  }
  width_ = tower(shapes, item_).size(1);
  if (tower(shapes, query_).size(1) != width_) {
    loss.fail("the query and the item need one width, but have ", model.parts()[query_].shape,
              " and ", model.parts()[item_].shape);
  }
}

CSR SampledSoftmax::target_scores(const Output& output, const at::Tensor& queries) const {
  const LogBatch& log = *output.values[encoder_.schema().features.size()].log;
  return sampled_matmul(pattern_of(log.targets, log.slots), queries, tower(output, item_));
}

at::Tensor SampledSoftmax::loss(const Output& output, const Examples& examples) const {
  const LogBatch& log = examples.batch.log.value();
  const at::Tensor queries = tower(output, query_) / temperature();
  const at::Tensor negatives = tower(output, item_).narrow(0, 0, log.corrections.size(0));
  const CSR targets = target_scores(output, queries);
  const CSR partitions = mul(targets.with_values(at::ones_like(targets.values())),
                             LogPartition::apply(queries, negatives, log.corrections, log.masked));
  // The same as -log(e^target / (e^target + e^partition)).
  return weighted_mean(at::softplus(partitions.values() - targets.values()), {}, examples);
}

Cells SampledSoftmax::predictions(const Output& output) const {
  return to_vector<float>(target_scores(output, tower(output, query_)).values());
}

Catalogue SampledSoftmax::catalogue(Model& model) const {
  const Party& items = encoder_.encoding()->log->items;
  Catalogue all{at::empty({items.nobody() + 1, width_}, at::device(device_).dtype(at::kFloat)),
                items.counts,
                positions_where(items.nobody(), [&](int32_t item) { return items.knows(item); })};
  all.popularity.push_back(0);
  const ExampleStream stream = stream_to(device_, encoder_.read_items(device_.is_cuda()));
  for (int64_t first = 0; const std::optional<Examples> examples = stream();) {
    const at::Tensor vectors = tower(model.infer(*examples), item_);
    check_finite(vectors, first);
    all.vectors.narrow(0, first, vectors.size(0)).copy_(vectors);
    first += vectors.size(0);
  }
  return all;
}

Customers SampledSoftmax::customers(const Output& output, const Examples& examples, Use use) const {
  const Audience& audience = examples.batch.audience;
  Customers asked{tower(output, query_)};
  for (int64_t query = 0; query < examples.batch.size; ++query) {
    const auto left_out =
        use == Use::kScoring && includes_seen_ ? std::span<const int32_t>() : audience.owned[query];
    asked.left_out.extend(left_out);
    asked.left_out.close();
    // No list would show an item that is left out, so a repeat is neither a hit nor a miss.
    std::ranges::set_difference(audience.wanted[query], left_out,
                                std::back_inserter(asked.wanted.items));
    asked.wanted.close();
    asked.is_stranger.push_back(!(reads_history_ && audience.has_history[query]) &&
                                !(reads_user_ && audience.is_known[query]));
  }
  return asked;
}

}  // namespace sparseloom::training
