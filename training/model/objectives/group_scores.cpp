#include "training/model/objectives/group_scores.h"

#include "training/io/storage/archive.h"
#include "training/model/objectives/objective.h"

namespace sparseloom::training {

void GroupScores::add(const std::vector<uint64_t>& groups, const at::Tensor& scores,
                      const at::Tensor& labels) {
  if (groups.empty()) {
    return;
  }
  const std::vector<float> said = to_vector<float>(scores), truth = to_vector<float>(labels);
  for (size_t row = 0; row < groups.size(); ++row) {
    if (groups[row] != 0) {
      rows_.push_back({groups[row], said[row], std::max(truth[row], 0.0F)});
    }
  }
}

void GroupScores::report(const Ranks& ranks, bool has_auc, Evaluation& evaluation) {
  for (const std::string& bytes : ranks.gather(ArchiveWriter::bytes_of(std::exchange(rows_, {})))) {
    std::vector<Row> part;
    ArchiveReader{bytes}(part);
    rows_.insert(rows_.end(), part.begin(), part.end());
  }
  std::ranges::sort(rows_, {},
                    [](const Row& row) { return std::tuple(row.group, -row.score, row.label); });

  const auto discount = [](size_t place) { return 1 / std::log2(place + 2); };
  double groups = 0, auc = 0, ndcg = 0;
  for (std::span<Row> rest(rows_); !rest.empty();) {
    const std::span group(rest.begin(),
                          std::ranges::upper_bound(rest, rest[0].group, {}, &Row::group));
    rest = rest.subspan(group.size());
    // Rows with one score share their places evenly.
    double gain = 0, positives = 0, pairs_in_order = 0;
    for (size_t first = 0, end = 0; first < group.size(); first = end) {
      double labels = 0, discounts = 0;
      for (; end < group.size() && group[end].score == group[first].score; ++end) {
        labels += group[end].label;
        discounts += discount(end);
      }
      gain += labels * discounts / (end - first);
      pairs_in_order += (end - first - labels) * (positives + labels / 2);
      positives += labels;
    }
    std::ranges::sort(group, std::greater(), &Row::label);
    if (group.front().label != group.back().label) {
      double ideal = 0;
      for (size_t place = 0; place < group.size(); ++place) {
        ideal += group[place].label * discount(place);
      }
      ++groups;
      ndcg += gain / ideal;
      auc += pairs_in_order / positives / (group.size() - positives);
    }
  }
  if (groups == 0) {
    note("the metrics of groups are null, because no group has two different labels");
  }
  const auto mean = [&](double total) {
    return groups > 0 ? std::optional(total / groups) : std::nullopt;
  };
  if (has_auc) {
    evaluation.metrics.emplace_back("group_auc", mean(auc));
  }
  evaluation.metrics.emplace_back("group_ndcg", mean(ndcg));
}

}  // namespace sparseloom::training
