#include "training/train/unseen_rows.h"

#include <torch/csrc/autograd/autograd.h>

namespace sparseloom::training {
namespace {

constexpr int64_t kSampleRows = 4096;
/// For each table. Fewer show nothing that chance does not.
constexpr int64_t kFewestHidden = 100;
constexpr int kSearchSteps = 4;

/// A search for the distance down a slope at which it is level, by secants.
class LineSearch {
 public:
  /// Stays put unless the gradients agree by two standard errors more than chance would have them.
  LineSearch(const at::Tensor& gradients, double example_weight) {
    const at::Tensor total = gradients.sum(0);
    const auto length = total.norm().item<double>();
    if (length > 2 * gradients.norm().item<double>()) {
      direction_ = -total / length;
      slope_ = least_slope_ = -length;
      // Newton's step, with the squares of the gradients for the curvature.
      next_ = example_weight * length / gradients.mv(direction_).square().sum().item<double>();
    }
  }

  bool moves() const { return direction_.defined(); }
  at::Tensor next_shift() const { return next_ * direction_; }
  at::Tensor best_shift() const { return best_ * direction_; }

  /// Takes the gradients at next_shift().
  void observe(const at::Tensor& gradients) {
    const auto slope = gradients.sum(0).dot(direction_).item<double>();
    if (std::abs(slope) < std::abs(least_slope_)) {
      least_slope_ = slope;
      best_ = next_;
    }
    const double curvature = (slope - slope_) / (next_ - at_);
    slope_ = slope;
    at_ = next_;
    next_ = curvature > 0 ? std::clamp(at_ - slope / curvature, at_ / 8, 4 * at_) : at_ / 2;
  }

 private:
  at::Tensor direction_;
  double at_ = 0;
  double slope_ = 0;
  double next_ = 0;
  double best_ = 0;
  double least_slope_ = 0;
};

}  // namespace

UnseenRows::UnseenRows(Model& model, const Objective& objective, const Schema& schema,
                       const Splits& splits)
    : model_(model), objective_(objective) {
  if (schema.has_graph || !objective.scores_rows_alone()) {
    return;
  }
  sample_ = *splits.undivided_stream(Split::kTrain, {.batch_size = kSampleRows, .shuffle = true})();
  const int64_t rows = sample_.batch.size;
  sample_.batch.whole_size = rows * model.ranks().size();  // Each rank has a copy.
  std::map<int64_t, Table> by_position;
  for (size_t i = 0; i < schema.features.size(); ++i) {
    const FeatureInfo& feature = schema.features[i];
    const double rate = splits.unseen_rates()[i];
    if (rate == 0 || feature.kind != FeatureKind::kId ||
        feature.table != schema.features[feature.first_twin].table) {
      continue;
    }
    // Where rare ids share the row, they say more about new ones than hidden ids do.
    const auto rare = (sample_.batch.features[i].ids == 0).sum().item<double>();
    const TableConfig& table = *model.tables()[feature.table].config;
    if (rare < rate * static_cast<double>(rows) && !table.frozen && !table.dynamic) {
      by_position[feature.table].features.push_back(i);
    }
  }
  const int64_t count = std::ssize(by_position);
  if (rows < kFewestHidden * count) {
    return;
  }
  const Embedding& embedding = model.inputs().embedding();
  for (auto& [position, table] : by_position) {
    const std::string& name = schema.tables[position].name;
    const at::Tensor held = embedding->local_ids(name);
    if (held.numel() > 0 && held[0].item<int64_t>() == 0) {
      table.row = embedding->local_shard(name)[0];
    }
    table.hidden = at::arange(std::ssize(tables_), rows, count,
                              sample_.batch.features[table.features[0]].ids.options());
    for (size_t i = 0; i < schema.features.size(); ++i) {
      if (splits.unseen_rates()[i] > 0 &&
          std::ranges::count(table.features, schema.features[i].first_twin) > 0) {
        sample_.batch.features[i].ids.index_fill_(0, table.hidden, 0);
      }
    }
    tables_.push_back(std::move(table));
  }
}

std::vector<at::Tensor> UnseenRows::gradients() {
  std::vector<size_t> features;
  for (const Table& table : tables_) {
    features.insert(features.end(), table.features.begin(), table.features.end());
  }
  const auto [output, vectors] = model_.trace(sample_, features);
  const at::Tensor loss = objective_.loss(output, sample_);
  const auto of_vectors = loss.requires_grad() ? torch::autograd::grad({loss}, vectors, {}, false,
                                                                       false, /*allow_unused=*/true)
                                               : std::vector<at::Tensor>(vectors.size());
  std::vector<at::Tensor> of_rows;
  for (size_t next = 0; const Table& table : tables_) {
    at::Tensor sum = at::zeros({table.hidden.size(0), vectors[next].size(1)}, at::kDouble);
    for (const size_t end = next + table.features.size(); next < end; ++next) {
      if (of_vectors[next].defined()) {
        sum += of_vectors[next].index_select(0, table.hidden).cpu();
      }
    }
    model_.ranks().broadcast(sum);  // Hosts may round differently, but must decide alike.
    of_rows.push_back(std::move(sum));
  }
  return of_rows;
}

void UnseenRows::settle(const std::vector<at::Tensor>& starts) {
  std::vector<LineSearch> searches;
  for (const at::Tensor& of_row : gradients()) {
    searches.emplace_back(of_row, 1.0 / static_cast<double>(sample_.batch.size));
  }
  const auto move_to = [&](auto shift_of) {
    for (size_t i = 0; i < tables_.size(); ++i) {
      if (searches[i].moves() && tables_[i].row.defined()) {
        tables_[i].row.copy_(starts[i].cpu() + std::invoke(shift_of, searches[i]));
      }
    }
  };
  for (int step = 0; step < kSearchSteps && std::ranges::any_of(searches, &LineSearch::moves);
       ++step) {
    move_to(&LineSearch::next_shift);
    const std::vector<at::Tensor> of_rows = gradients();
    for (size_t i = 0; i < searches.size(); ++i) {
      if (searches[i].moves()) {
        searches[i].observe(of_rows[i]);
      }
    }
  }
  move_to(&LineSearch::best_shift);
}

void UnseenRows::while_settled(c10::function_ref<void()> use) {
  std::vector<at::Tensor> starts;
  starts.reserve(tables_.size());
  for (const Table& table : tables_) {
    starts.push_back(table.row.defined() ? table.row.clone() : at::Tensor());
  }
  if (!tables_.empty()) {
    settle(starts);
  }
  use();
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (starts[i].defined()) {
      tables_[i].row.copy_(starts[i]);
    }
  }
}

}  // namespace sparseloom::training
