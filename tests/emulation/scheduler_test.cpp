// The emulation itself must notice the mistakes that it is there to catch.
#include <numeric>

#include "arrays.h"
#include "context.h"
#include "csrc/core/cuda/reduce.cuh"

namespace sparseloom::testing {
namespace {

using cuda::kAllLanes;
using cuda::launch;

__device__ void sum_thread_indices(int* out, int stride) {
  out[threadIdx.x] = cuda::block_reduce(static_cast<int>(threadIdx.x), cuda::Sum(), stride);
}

__device__ void shuffle_in_half_a_warp() {
  if (threadIdx.x < 16) {
    __shfl_xor_sync(kAllLanes, 1, 1);
  }
}

__device__ void barrier_in_one_warp() {
  if (threadIdx.x < 32) {
    __syncthreads();
  }
}

__device__ void reverse(int* out, bool with_barrier) {
  __shared__ int values[64];
  values[threadIdx.x] = static_cast<int>(cuda::thread_index()) + 1000 * with_barrier;
  if (with_barrier) {
    __syncthreads();
  }
  out[cuda::thread_index()] = values[63 - threadIdx.x] - 1000 * with_barrier;
}

__device__ void write_ones(int* out) { out[threadIdx.x] = 1; }

TEST(Emulation, ReducesOverABlock) {
  EmulatedContext context;
  std::vector<int> out(128);
  launch<sum_thread_indices>(context, {1, 128}, out.data(), 1);
  EXPECT_EQ(out, std::vector<int>(128, 127 * 64));
  launch<sum_thread_indices>(context, {1, 128}, out.data(), 2);
  EXPECT_EQ(out[6], 63 * 64);
  EXPECT_EQ(out[127], 64 * 64);
}

TEST(Emulation, RefusesDivergence) {
  EmulatedContext context;
  EXPECT_THROW(launch<shuffle_in_half_a_warp>(context, {1}), std::logic_error);
  EXPECT_THROW(launch<barrier_in_one_warp>(context, {1}), std::logic_error);
}

TEST(Emulation, ShowsAMissingBarrier) {
  EmulatedContext context;
  std::vector<int> out(64);
  std::vector<int> reversed(64);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  launch<reverse>(context, {1, 64}, out.data(), true);
  EXPECT_EQ(out, reversed);
  launch<reverse>(context, {1, 64}, out.data(), false);
  EXPECT_NE(out, reversed);
}

TEST(EmulationDeathTest, CatchesAnOverrun) {
  EmulatedContext context;
  EXPECT_DEATH(launch<write_ones>(context, {1, 32}, context.scratch<int>(31)), "overflow");
}

}  // namespace
}  // namespace sparseloom::testing
