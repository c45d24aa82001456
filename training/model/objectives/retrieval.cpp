#include "training/model/objectives/retrieval.h"

namespace sparseloom::training {
namespace {

/// Means over the queries that want an item.
class ListMetrics {
 public:
  ListMetrics(int64_t k, const Catalogue& catalogue)
      : k_(k),
        candidates_(std::ssize(catalogue.candidates)),
        is_listed_(at::zeros({catalogue.vectors.size(0)}, at::kInt)) {}

  void add(const ItemLists& lists, const ItemLists& wanted) {
    const auto worth = [](int64_t place) { return 1 / std::log2(place + 2); };
    auto* is_listed = is_listed_.mutable_data_ptr<int32_t>();
    for (int64_t query = 0; query < lists.size(); ++query) {
      const int64_t count = std::ssize(wanted[query]);
      if (count == 0) {
        continue;
      }
      double hits = 0, gain = 0, ideal = 0;
      for (int64_t place = 0; const int32_t item : lists[query]) {
        if (std::ranges::binary_search(wanted[query], item)) {
          reciprocal_rank_ += hits++ == 0 ? 1.0 / (place + 1) : 0;
          gain += worth(place);
        }
        is_listed[item] = 1;
        ++place;
      }
      for (int64_t place = 0; place < std::min(count, k_); ++place) {
        ideal += worth(place);
      }
      recall_ += hits / count;
      ndcg_ += gain / ideal;
      ++queries_;
    }
  }

  /// Collective.
  void report(const std::string& prefix, const Ranks& ranks, Evaluation& evaluation) {
    ranks.sum({&queries_, &recall_, &ndcg_, &reciprocal_rank_});
    const auto listed = ranks.sum(is_listed_).count_nonzero().item<double>();
    for (const auto& [name, value] : {std::pair{"recall@", recall_ / queries_},
                                      {"ndcg@", ndcg_ / queries_},
                                      {"mrr@", reciprocal_rank_ / queries_},
                                      {"coverage@", listed / std::max<int64_t>(candidates_, 1)}}) {
      evaluation.metrics.emplace_back(concat(prefix, name, k_),
                                      queries_ > 0 ? std::optional(value) : std::nullopt);
    }
  }

 private:
  int64_t k_;
  int64_t candidates_;
  at::Tensor is_listed_;
  double queries_ = 0;
  double recall_ = 0;
  double ndcg_ = 0;
  double reciprocal_rank_ = 0;
};

}  // namespace

Retrieval::Retrieval(const Node& loss, Ranks ranks)
    : Objective(std::move(ranks)),
      temperature_(loss["temperature"].number_or(1, 1e-6)),
      k_(loss["k"].integer_or(10, 1, 10'000)) {}

std::vector<std::string> Retrieval::metric_names() const {
  return {concat("ndcg@", k_), concat("recall@", k_), concat("mrr@", k_)};
}

Evaluation Retrieval::evaluate(Model& model, const ExampleStream& stream) const {
  const Ranker ranker(catalogue(model));
  ListMetrics ours(k_, ranker.catalogue()), popular(k_, ranker.catalogue());
  for (int64_t rows = 0; const std::optional<Examples> examples = stream();) {
    const Customers asked = customers(model.infer(*examples), *examples, Use::kScoring);
    check_finite(asked.vectors, std::exchange(rows, rows + examples->batch.size));
    ours.add(ranker.best_or_popular(asked.vectors, asked.left_out, asked.is_stranger, k_).lists,
             asked.wanted);
    popular.add(ranker.most_popular(asked.left_out, k_).lists, asked.wanted);
  }
  Evaluation evaluation;
  ours.report("", ranks(), evaluation);
  popular.report(kBaselinePrefix, ranks(), evaluation);
  if (!evaluation.metrics[0].second) {
    note(item_feature() ? "the metrics are null, because no row is positive"
                        : "the metrics are null, because each user already has the held-out items; "
                          "to predict repeats in time, set loss.include_seen to true");
  }
  return evaluation;
}

}  // namespace sparseloom::training
