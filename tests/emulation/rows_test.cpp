#include "csrc/sparse/cuda/rows.cuh"

#include "patterns.h"

namespace sparseloom::testing {
namespace {

/// Counts the visits to each element, and notes the size of each row's team.
struct Visit {
  static constexpr cuda::Join kJoin = cuda::Join::Nothing;
  int64_t heads;
  int* visits;
  int* team_sizes;

  template <bool is_block>
  __device__ void operator()(cuda::Team<is_block> team, const cuda::Row& row, int64_t tile) const {
    const cuda::Share share(team, row, tile, heads);
    for (int64_t step = 0; step < share.count; ++step) {
      ++visits[share[step]];
    }
    if (row.exists) {
      team_sizes[row.index] = team.width() * team.depth();
    }
  }
};

std::vector<int> team_sizes(const Integers& lengths, int64_t heads) {
  const TestPattern pattern(lengths);
  std::vector<int> visits(pattern.nnz * heads);
  std::vector<int> sizes(pattern.rows);
  EmulatedContext context;
  cuda::for_each_row(context, pattern.crow.indices(), pattern.rows, pattern.nnz,
                     cuda::tiling_for(heads), Visit{heads, visits.data(), sizes.data()});
  EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  return sizes;
}

TEST(Rows, TeamsFollowTheRowLengths) {
  for (const int group : {1, 2, 4, 8, 16}) {
    const int64_t limit = cuda::kGroupSteps * group;
    const auto sizes = team_sizes(among(2000, 3 * group - 1, {limit, limit + 1, 1024, 1025}), 1);
    EXPECT_EQ(std::vector(sizes.begin() + 999, sizes.begin() + 1005),
              (std::vector{group, group, 32, 32, 512, group}));
  }
  EXPECT_EQ(team_sizes({0, 256, 257}, 33), (std::vector{32, 32, 512}));
}

TEST(Rows, MoreLongRowsThanBlocks) {
  const Integers lengths(cuda::kMaxLongRowBlocks + 1, cuda::kWarpSteps + 1);
  EXPECT_EQ(team_sizes(lengths, 17), std::vector<int>(lengths.size(), 512));
}

}  // namespace
}  // namespace sparseloom::testing
