#include "training/model/objectives/ranker.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <numeric>

namespace sparseloom::training {
namespace {

/// The queries and the items of one product. On a CPU, its scores stay in the cache.
struct Tile {
  int64_t queries;
  int64_t items;
};
constexpr Tile kCpuTile{128, 1024};
constexpr Tile kGpuTile{1024, 32768};

/// One query's best items so far. Of equal scores, the earlier item wins.
class Leaders {
 public:
  struct Entry {
    float score;
    int32_t item;

    bool operator<(const Entry& other) const {
      return score > other.score || (score == other.score && item < other.item);
    }
  };

  Leaders(int64_t k, std::span<const int32_t> left_out) : k_(k), left_out_(left_out) {}

  void offer(Entry entry) {
    const bool is_full = std::ssize(heap_) == k_;
    if ((is_full && !(entry < heap_.front())) ||
        std::ranges::binary_search(left_out_, entry.item)) {
      return;
    }
    if (is_full) {
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.pop_back();
    }
    heap_.push_back(entry);
    std::push_heap(heap_.begin(), heap_.end());
    bar_ = std::ssize(heap_) == k_ ? heap_.front().score : -INFINITY;
  }

  /// Nearly every stretch has no score that reaches the bar, which takes a few vectors to see.
  void offer_all(const float* scores, std::span<const int32_t> items) {
    constexpr size_t kStretch = 32;
    for (size_t first = 0; first < items.size(); first += kStretch) {
      const size_t end = std::min(first + kStretch, items.size());
      if (end - first == kStretch) {
        int32_t reached = 0;
#pragma omp simd reduction(+ : reached)
        for (size_t i = 0; i < kStretch; ++i) {
          reached += scores[first + i] >= bar_ ? 1 : 0;
        }
        if (reached == 0) {
          continue;
        }
      }
      for (size_t i = first; i < end; ++i) {
        if (scores[i] >= bar_) {
          offer({scores[i], items[i]});
        }
      }
    }
  }

  /// The most of one product's scores that could matter.
  int64_t needs() const { return k_ + std::ssize(left_out_); }

  void move_into(Ranking& ranking) {
    std::sort_heap(heap_.begin(), heap_.end());
    for (const Entry& entry : std::exchange(heap_, {})) {
      ranking.lists.items.push_back(entry.item);
      ranking.scores.push_back(entry.score);
    }
    ranking.lists.close();
  }

 private:
  int64_t k_;
  std::span<const int32_t> left_out_;
  std::vector<Entry> heap_;  // with the worst on top
  float bar_ = -INFINITY;
};

/// A GPU sends only each row's highest scores to the host.
void offer_scores(const at::Tensor& scores, std::span<const int32_t> items,
                  std::span<Leaders> rows) {
  if (scores.is_cpu()) {
    for (const float* row = scores.const_data_ptr<float>(); Leaders& leaders : rows) {
      leaders.offer_all(std::exchange(row, row + items.size()), items);
    }
    return;
  }
  const int64_t count = std::min<int64_t>(
      std::ranges::max_element(rows, {}, &Leaders::needs)->needs(), std::ssize(items));
  auto [values, places] = scores.topk(count, 1, /*largest=*/true, /*sorted=*/false);
  values = values.cpu().contiguous();
  places = places.cpu().contiguous();
  for (int64_t i = 0; i < values.numel(); ++i) {
    rows[i / count].offer(
        {values.const_data_ptr<float>()[i], items[places.const_data_ptr<int64_t>()[i]]});
  }
}

}  // namespace

Ranker::Ranker(Catalogue catalogue)
    : catalogue_(std::move(catalogue)),
      candidates_(at::tensor(catalogue_.candidates).to(catalogue_.vectors.device(), at::kLong)),
      by_popularity_(catalogue_.candidates),
      total_popularity_(
          std::accumulate(catalogue_.popularity.begin(), catalogue_.popularity.end(), 1e-30)) {
  std::ranges::stable_sort(by_popularity_, std::greater(),
                           [&](int32_t item) { return catalogue_.popularity[item]; });
}

Ranking Ranker::best(const at::Tensor& queries, const ItemLists& left_out, int64_t k) const {
  std::vector<Leaders> leaders;
  leaders.reserve(left_out.size());
  for (int64_t query = 0; query < left_out.size(); ++query) {
    leaders.emplace_back(k, left_out[query]);
  }
  const Tile tile = queries.is_cpu() ? kCpuTile : kGpuTile;
  const std::span items(catalogue_.candidates);
  const auto rank = [&](int64_t first_query, int64_t end_query) {
    at::Tensor scores = at::empty({0}, queries.options());
    for (int64_t first = 0; first < std::ssize(items); first += tile.items) {
      const int64_t count = std::min(tile.items, std::ssize(items) - first);
      const at::Tensor vectors =
          catalogue_.vectors.index_select(0, candidates_.narrow(0, first, count));
      for (int64_t query = first_query; query < end_query; query += tile.queries) {
        const int64_t rows = std::min(tile.queries, end_query - query);
        scores.resize_({rows, count});
        at::mm_out(scores, queries.narrow(0, query, rows), vectors.t());
        offer_scores(scores, items.subspan(first, count), std::span(leaders).subspan(query, rows));
      }
    }
  };
  at::parallel_for(0, left_out.size(), queries.is_cpu() ? tile.queries : left_out.size() + 1, rank);
  Ranking ranking;
  for (Leaders& of_query : leaders) {
    of_query.move_into(ranking);
  }
  return ranking;
}

void Ranker::add_popular(std::span<const int32_t> left_out, int64_t k, Ranking& ranking) const {
  int64_t taken = 0;
  for (auto item = by_popularity_.begin(); item != by_popularity_.end() && taken < k; ++item) {
    if (!std::ranges::binary_search(left_out, *item)) {
      ranking.lists.items.push_back(*item);
      ranking.scores.push_back(
          static_cast<float>(catalogue_.popularity[*item] / total_popularity_));
      ++taken;
    }
  }
  ranking.lists.close();
}

Ranking Ranker::most_popular(const ItemLists& left_out, int64_t k) const {
  Ranking ranking;
  for (int64_t query = 0; query < left_out.size(); ++query) {
    add_popular(left_out[query], k, ranking);
  }
  return ranking;
}

Ranking Ranker::best_or_popular(const at::Tensor& queries, const ItemLists& left_out,
                                const std::vector<bool>& is_stranger, int64_t k) const {
  std::vector<int64_t> known;
  ItemLists of_known;
  for (int64_t query = 0; query < left_out.size(); ++query) {
    if (!is_stranger[query]) {
      known.push_back(query);
      of_known.extend(left_out[query]);
      of_known.close();
    }
  }
  const Ranking found =
      best(queries.index_select(0, at::tensor(known).to(queries.device())), of_known, k);
  Ranking ranking;
  for (int64_t query = 0, next = 0; query < left_out.size(); ++query) {
    if (is_stranger[query]) {
      add_popular(left_out[query], k, ranking);
      continue;
    }
    const auto scores = found.scores.begin() + found.lists.offsets[next];
    ranking.scores.insert(ranking.scores.end(), scores, scores + std::ssize(found.lists[next]));
    ranking.lists.extend(found.lists[next++]);
    ranking.lists.close();
  }
  return ranking;
}

}  // namespace sparseloom::training
