#include "training/model/inputs.h"

namespace sparseloom::training {
namespace {

/// A guess for the planner, since the schema does not know.
constexpr double kIdsInABag = 10;

at::Tensor weights_of(const Bags& bags) {
  return bags.weights.defined() ? bags.weights : at::ones_like(bags.ids, at::kFloat);
}

/// What the combiner divides each bag's sum by, as a column.
at::Tensor divisors(Combiner combiner, const CSR& weights) {
  const at::Tensor divisor = combiner == Combiner::Mean
                                 ? sum(weights, -1)
                                 : sum(weights.with_values(weights.values().square()), -1).sqrt();
  return divisor.unsqueeze(1);
}

}  // namespace

Inputs::Inputs(const Node& config, const Schema& schema, const ModelOptions& options)
    : ranks_(options.ranks.size()), tables_(plan_tables(config, schema, options)) {
  FeatureConfigs lookups;
  for (const FeatureInfo& info : schema.features) {
    const Node feature = config["features"][info.name];
    features_.push_back({info, feature["l2"].number_or(0, 0), read_dropout(feature["dropout"])});
    if (info.kind != FeatureKind::kNumbers) {
      const double ids = (info.kind == FeatureKind::kBag ? kIdsInABag : 1) * options.batch_size;
      lookups.emplace_back(info.name,
                           FeatureConfig{tables_[info.table].config, info.max_sequence_length,
                                         info.pooled, ids / ranks_});
    }
  }
  if (!lookups.empty()) {
    // Ranks enqueue the next batch before they look the current one up.
    embedding_ = Embedding(lookups, optim::SGD{}, options.ranks.group(),
                           EmbeddingOptions{.device = options.device, .queue_depth = 2});
  }
}

at::Tensor Inputs::drop(const Feature& feature, const FeatureValues& values, Bags& bags) const {
  const auto mask = [&](at::IntArrayRef sizes, const at::Tensor& beside) {
    return apply_dropout(at::ones(sizes, beside.options().dtype(at::kFloat)), feature.dropout,
                         true);
  };
  if (feature.kind == FeatureKind::kNumbers) {
    return mask(values.numbers.sizes(), values.numbers);
  }
  if (feature.max_sequence_length > 0) {
    return mask({bags.offsets.size(0) - 1, feature.max_sequence_length, 1}, bags.ids);
  }
  if (feature.kind == FeatureKind::kId || !feature.pooled) {
    return mask({bags.ids.size(0), 1}, bags.ids);
  }

  const at::Tensor weights = weights_of(bags);
  bags.weights = weights * mask(weights.sizes(), weights);
  const Combiner combiner = tables_[feature.table].config->combiner;
  if (combiner == Combiner::Sum) {
    return {};
  }
  // The lookup divides by the weights that are left. Dropout divides by those of the whole bag.
  const CSR whole(bags.pattern(), weights);
  const at::Tensor scale =
      divisors(combiner, whole.with_values(bags.weights)) / divisors(combiner, whole);
  return scale.nan_to_num(0, 0, 0);
}

Prepared Inputs::prepare(Examples examples, bool training, bool ahead) {
  Prepared prepared{.examples = std::move(examples),
                    .is_enqueued = ahead && !embedding_.is_empty()};
  for (size_t i = 0; i < features_.size(); ++i) {
    const Feature& feature = features_[i];
    const FeatureValues& values = prepared.examples.batch.features[i];
    Bags bags(values.ids, values.offsets,
              feature.pooled && feature.max_sequence_length == 0 ? values.weights : at::Tensor());
    prepared.dropout_scales.push_back(training && feature.dropout > 0 ? drop(feature, values, bags)
                                                                      : at::Tensor());
    if (feature.kind != FeatureKind::kNumbers) {
      prepared.ids.emplace(feature.name, std::move(bags));
    }
  }
  if (prepared.is_enqueued) {
    embedding_->enqueue(prepared.ids);
  }
  return prepared;
}

Values Inputs::forward(const Prepared& prepared) {
  NamedTensors activations;
  if (embedding_) {
    activations = prepared.is_enqueued ? embedding_->dequeue() : embedding_->forward(prepared.ids);
  }
  Values values;
  for (size_t i = 0; i < features_.size(); ++i) {
    const Feature& feature = features_[i];
    const FeatureValues& given = prepared.examples.batch.features[i];
    Value& value = values.emplace_back(
        feature.kind == FeatureKind::kNumbers ? given.numbers : activations.at(feature.name));
    if (const at::Tensor& scale = prepared.dropout_scales[i]; scale.defined()) {
      value.dense = value.dense * scale;
    }
    if (feature.kind == FeatureKind::kBag && !feature.pooled) {
      const Bags bags(given.ids, given.offsets, given.weights);
      value.sparse = CSR(bags.pattern(), weights_of(bags));
    }
  }
  if (prepared.examples.graph) {
    values.emplace_back(*prepared.examples.graph);
  }
  if (const std::optional<LogBatch>& log = prepared.examples.batch.log) {
    values.emplace_back(CSR(pattern_of(log->history, log->slots), log->history_shares)).log =
        std::make_shared<LogBatch>(*log);
  }
  return values;
}

at::Tensor Inputs::penalty(const Values& values, const Examples& examples) const {
  const double rows_per_rank = 1.0 * examples.batch.whole_size / (examples.graph ? 1 : ranks_);
  at::Tensor total;
  for (size_t i = 0; i < features_.size(); ++i) {
    if (features_[i].l2 > 0) {
      const at::Tensor& rows = values[i].dense;
      const at::Tensor term = (rows * rows).sum() * (features_[i].l2 / rows_per_rank);
      total = total.defined() ? total + term : term;
    }
  }
  return total;
}

}  // namespace sparseloom::training
