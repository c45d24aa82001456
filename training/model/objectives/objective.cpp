#include "training/model/objectives/objective.h"

#include "training/model/objectives/binary_scores.h"
#include "training/model/objectives/group_scores.h"
#include "training/model/objectives/in_batch_softmax.h"
#include "training/model/objectives/sampled_softmax.h"
#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

/// Calls `visit(outputs, labels)` on the scored part of each batch, and returns the number of rows
/// on all ranks.
template <typename Visit>
double for_each_scored(Model& model, const ExampleStream& stream, GroupScores& groups,
                       Visit visit) {
  int64_t rows = 0;
  while (const std::optional<Examples> examples = stream()) {
    const at::Tensor outputs = model.infer(*examples).value;
    check_finite(outputs, rows);
    visit(examples->scored(outputs), examples->scored(examples->batch.labels));
    groups.add(examples->batch.groups, outputs, examples->batch.labels);
    rows += examples->scored_count();
  }
  if (rows == 0) {
    throw UserError("there are no labelled rows to evaluate");
  }
  return rows;
}

double total_of(const at::Tensor& values) { return values.sum(at::kDouble).item<double>(); }

/// The model works in standard deviations from the labels' mean, so their unit does not matter.
class SquaredError : public Objective {
 public:
  SquaredError(const Schema& schema, const Ranks& ranks)
      : Objective(ranks),
        has_groups_(schema.has_groups),
        mean_(schema.label_mean),
        unit_(schema.label_stddev > 0 ? schema.label_stddev : 1),
        // Around a mean that is far larger than the spread, float32 has too few digits left.
        dtype_(std::abs(mean_) > 100 * unit_ && !schema.is_format_1 ? at::kDouble : at::kFloat) {}

  at::Tensor loss(const Output& output, const Examples& examples) const override {
    const at::Tensor targets =
        ((examples.scored(examples.batch.labels).to(dtype_) - mean_) / unit_).to(at::kFloat);
    return weighted_mean(
        at::mse_loss(examples.scored(output.value).flatten(), targets, at::Reduction::None),
        examples.scored(examples.batch.weights), examples);
  }

  std::vector<std::string> metric_names() const override {
    return has_groups_ ? Node::Names{"rmse", "mae", "group_ndcg"} : Node::Names{"rmse", "mae"};
  }

  Evaluation evaluate(Model& model, const ExampleStream& stream) const override {
    double squared = 0;
    double absolute = 0;
    GroupScores groups;
    const double rows = for_each_scored(
        model, stream, groups, [&](const at::Tensor& outputs, const at::Tensor& labels) {
          const at::Tensor errors = in_label_units(outputs).to(at::kDouble) - labels.to(dtype_);
          squared += total_of(errors.square());
          absolute += total_of(errors.abs());
        });
    ranks().sum({&squared, &absolute});
    Evaluation evaluation{
        .metrics = {{"rmse", std::sqrt(squared / rows)}, {"mae", absolute / rows}}};
    if (has_groups_) {
      groups.report(ranks(), /*has_auc=*/false, evaluation);
    }
    return evaluation;
  }

  Cells predictions(const Output& output) const override {
    const at::Tensor values = in_label_units(output.value);
    return dtype_ == at::kDouble ? Cells(to_vector<double>(values)) : to_vector<float>(values);
  }

 private:
  at::Tensor in_label_units(const at::Tensor& outputs) const {
    return outputs.flatten().to(dtype_) * unit_ + mean_;
  }

  bool has_groups_;
  double mean_;
  double unit_;
  at::ScalarType dtype_;
};

/// The model's output is added to the log-odds of the training rows.
class BinaryCrossEntropy : public Objective {
 public:
  BinaryCrossEntropy(const Schema& schema, const Ranks& ranks)
      : Objective(ranks), has_groups_(schema.has_groups) {
    const double share = std::clamp(schema.label_mean, 1e-6, 1 - 1e-6);
    prior_ = std::log(share / (1 - share));
  }

  at::Tensor loss(const Output& output, const Examples& examples) const override {
    return weighted_mean(
        losses(logits(examples.scored(output.value)), examples.scored(examples.batch.labels)),
        examples.scored(examples.batch.weights), examples);
  }

  std::vector<std::string> metric_names() const override {
    Node::Names names = {"log_loss", "auc", "accuracy", "group_auc", "group_ndcg"};
    names.resize(has_groups_ ? 5 : 3);
    return names;
  }

  Evaluation evaluate(Model& model, const ExampleStream& stream) const override {
    BinaryScores scores;
    double expected = 0;
    double positives = 0;
    double loss = 0;
    double correct = 0;
    GroupScores groups;
    const double rows = for_each_scored(
        model, stream, groups, [&](const at::Tensor& outputs, const at::Tensor& labels) {
          const at::Tensor batch_logits = logits(outputs);
          loss += total_of(losses(batch_logits, labels));
          expected += total_of(batch_logits.sigmoid());
          positives += total_of(labels);
          const std::vector<float> said = to_vector<float>(batch_logits);
          const std::vector<float> truth = to_vector<float>(labels);
          for (size_t i = 0; i < said.size(); ++i) {
            scores.add(said[i], truth[i] > 0.5F);
            correct += (said[i] > 0) == (truth[i] > 0.5F);
          }
        });
    ranks().sum({&loss, &correct, &expected, &positives});
    scores.gather(ranks());
    BinaryScores::Summary summary = scores.summarise();
    if (!summary.auc) {
      note("AUC is null, because the rows are all of one class");
    }
    Evaluation evaluation{
        .metrics = {{"auc", summary.auc},
                    {"log_loss", loss / rows},
                    {"accuracy", correct / rows},
                    {"calibration",
                     positives > 0 ? std::optional(expected / positives) : std::nullopt}},
        .roc = std::move(summary.roc),
        .calibration = std::move(summary.calibration)};
    if (has_groups_) {
      groups.report(ranks(), /*has_auc=*/true, evaluation);
    }
    return evaluation;
  }

  Cells predictions(const Output& output) const override {
    return to_vector<float>(logits(output.value).sigmoid());
  }

 private:
  at::Tensor logits(const at::Tensor& outputs) const { return outputs.flatten() + prior_; }

  /// Labels are 0 or 1. Torch's own loss would wait for every thread, even on a small batch.
  static at::Tensor losses(const at::Tensor& logits, const at::Tensor& labels) {
    return at::softplus((1 - 2 * labels) * logits);
  }

  bool has_groups_;
  double prior_;
};

class CrossEntropy : public Objective {
 public:
  CrossEntropy(const Schema& schema, const Ranks& ranks)
      : Objective(ranks), classes_(schema.classes) {}

  at::Tensor loss(const Output& output, const Examples& examples) const override {
    return weighted_mean(
        losses(examples.scored(output.value), examples.scored(examples.batch.labels)),
        examples.scored(examples.batch.weights), examples);
  }

  std::vector<std::string> metric_names() const override { return {"log_loss", "accuracy"}; }

  Evaluation evaluate(Model& model, const ExampleStream& stream) const override {
    double loss = 0;
    double correct = 0;
    GroupScores groups;
    const double rows = for_each_scored(
        model, stream, groups, [&](const at::Tensor& outputs, const at::Tensor& labels) {
          loss += total_of(losses(outputs, labels));
          correct += total_of(outputs.flatten(1).argmax(1) == labels);
        });
    ranks().sum({&loss, &correct});
    return {.metrics = {{"accuracy", correct / rows}, {"log_loss", loss / rows}}};
  }

  Cells predictions(const Output& output) const override {
    std::vector<std::string> labels;
    for (const int64_t chosen : to_vector<int64_t>(output.value.flatten(1).argmax(1))) {
      labels.push_back(classes_[chosen]);
    }
    return labels;
  }

 private:
  static at::Tensor losses(const at::Tensor& outputs, const at::Tensor& labels) {
    return at::cross_entropy_loss(outputs.flatten(1), labels, {}, at::Reduction::None);
  }

  std::vector<std::string> classes_;
};

}  // namespace

void check_finite(const at::Tensor& outputs, int64_t rows_before) {
  if (std::isfinite(outputs.sum().item<double>())) {
    return;
  }
  const at::Tensor is_finite = outputs.isfinite();  // Finite numbers may have overflowed the sum.
  if (!is_finite.all().item<bool>()) {
    throw NotFinite(rows_before + (~is_finite).nonzero()[0][0].item<int64_t>());
  }
}

at::Tensor Objective::weighted_mean(const at::Tensor& values, const at::Tensor& weights,
                                    const Examples& examples) const {
  if (!weights.defined()) {
    return values.sum() / (1.0 * examples.scored_count() / ranks_.size());
  }
  return (values * weights).sum() / (ranks_.sum(weights.sum()).clamp_min(1e-30) / ranks_.size());
}

Task task_of(const Node& config) {
  const std::string loss = type_of(config["loss"])
                               .choice({"binary_cross_entropy", "mean_squared_error",
                                        "cross_entropy", "in_batch_softmax", "sampled_softmax"});
  if (loss == "sampled_softmax") {
    options_of(config["loss"])
        .allow_keys({"type", "query", "item", "negatives", "temperature", "k", "include_seen"});
  }
  if ((loss == "sampled_softmax") != static_cast<bool>(config["data"]["log"])) {
    config["loss"].fail(loss == "sampled_softmax" ? "sampled_softmax needs data.log"
                                                  : "must be sampled_softmax for data.log");
  }
  return loss == "binary_cross_entropy" ? Task::kBinary
         : loss == "mean_squared_error" ? Task::kRegression
         : loss == "cross_entropy"      ? Task::kMulticlass
                                        : Task::kUnlabeled;
}

std::unique_ptr<Objective> make_objective(const Node& config, const Encoder& encoder,
                                          Model& model) {
  const Schema& schema = encoder.schema();
  const Task task = task_of(config);
  if (schema.has_log) {
    return std::make_unique<SampledSoftmax>(config, encoder, model);
  }
  if (task == Task::kUnlabeled) {
    return std::make_unique<InBatchSoftmax>(config, schema, model);
  }
  options_of(config["loss"]).allow_keys({"type"});
  const int64_t needed = task == Task::kMulticlass ? std::ssize(schema.classes) : 1;
  if (model.placeholder_output().value[0].numel() != needed) {
    config["model"].elements().back().fail(
        type_of(config["loss"]).text(), " needs the last layer to give [rows, ", needed,
        "], but it gives ", model.parts().back().shape,
        task == Task::kMulticlass ? "; \"classes\" may stand for a number of units" : "");
  }
  if (task == Task::kMulticlass) {
    return std::make_unique<CrossEntropy>(schema, model.ranks());
  }
  if (task == Task::kBinary) {
    return std::make_unique<BinaryCrossEntropy>(schema, model.ranks());
  }
  return std::make_unique<SquaredError>(schema, model.ranks());
}

}  // namespace sparseloom::training
