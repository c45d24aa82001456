#include <algorithm>
#include <numeric>
#include <set>

#include "tests/cpp/training/folder.h"
#include "training/data/batcher.h"

namespace sparseloom::training {
namespace {

constexpr int kRows = 100'000;
constexpr int kWidth = 100;

/// The first number of each row of an epoch.
std::vector<float> epoch(const Cache& cache, uint64_t number, int64_t skip) {
  Batcher batcher(cached_windows(cache, Split::kTrain, Random(0, number), skip), 999);
  std::vector<float> values;
  while (const std::optional<Rows> rows = batcher.next()) {
    for (int64_t row = 0; row < rows->size; ++row) {
      values.push_back(rows->features[0].numbers[row * kWidth]);
    }
  }
  return values;
}

using Stream = FolderTest;

// Rows this wide fill more than one shuffle buffer.
TEST_F(Stream, AnEpochIsAPermutationThatResumesAnywhere) {
  std::string text = "x,y\n";
  for (int row = 0; row < kRows; ++row) {
    text += std::to_string(row) + (row % 2 == 0 ? ",0\n" : ",1\n");
  }
  write("rows", text);
  std::string columns = R"("x")";
  for (int i = 1; i < kWidth / 2; ++i) {
    columns += R"(, "x")";
  }
  const Cache cache = build(
      R"({"data": {"train": "rows", "label": "y"},
          "features": {"x": {"type": "number", "transform": "none", "missing_flag": true}}})",
      {"features.x.columns=[" + columns + "]"});

  const std::vector<float> whole = epoch(cache, 0, 0);
  for (const int64_t skip : {999, 95'000, kRows}) {
    EXPECT_TRUE(epoch(cache, 0, skip) == std::vector(whole.begin() + skip, whole.end())) << skip;
  }
  EXPECT_FALSE(epoch(cache, 1, 0) == whole);
  EXPECT_NEAR(std::accumulate(whole.begin(), whole.begin() + 1000, 0.0) / 1000, kRows / 2.0, 8000);

  std::vector<float> sorted = whole;
  std::ranges::sort(sorted);
  std::vector<float> expected(kRows);
  std::iota(expected.begin(), expected.end(), 0.0F);
  EXPECT_TRUE(sorted == expected);
}

TEST_F(Stream, RanksDivideTheBatchesOfOneProcess) {
  std::string text = "x,y\n";
  for (int row = 0; row < 20'000; ++row) {
    text += std::to_string(row) + (row % 2 == 0 ? ",0\n" : ",1\n");
  }
  write("rows", text);
  const Cache cache = build(R"({"data": {"train": "rows", "label": "y"},
                                "features": {"x": {"type": "number", "transform": "none"}}})");
  const auto batches = [&](std::optional<Random> random, int64_t size, int64_t ranks) {
    std::vector<std::multiset<float>> all;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      Batcher batcher(cached_windows(cache, Split::kTrain, random, size, {rank, ranks, size}),
                      size);
      for (size_t i = 0; const std::optional<Rows> rows = batcher.next(); ++i) {
        all.resize(std::max(all.size(), i + 1));
        for (const Column& column : rows->features) {
          all[i].insert(column.numbers.begin(), column.numbers.end());
        }
        EXPECT_NEAR(rows->size, 1.0 * batcher.whole_size() / ranks, 0.25 * size);
      }
    }
    return all;
  };
  // Of 20 chunks, up to 5 ranks read their own; unshuffled, that takes large batches too.
  for (const std::optional<Random>& random : {std::optional(Random(0)), std::optional<Random>()}) {
    for (const int64_t size : {999, 9000}) {
      for (const int64_t ranks : {2, 5, 6}) {
        EXPECT_TRUE(batches(random, size, ranks) == batches(random, size, 1))
            << size << " " << ranks;
      }
    }
  }
}

}  // namespace
}  // namespace sparseloom::training
