#include <algorithm>
#include <numeric>

#include "tests/cpp/data/folder.h"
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

}  // namespace
}  // namespace sparseloom::training
