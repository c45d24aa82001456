// The only file that includes CUB, which is slow to compile.
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "csrc/core/cuda/context.h"

namespace sparseloom {
namespace {

/// A CUB algorithm is called twice: to ask how much memory it needs, and then to run.
template <typename Algorithm>
void run_with_scratch(CudaContext& context, const Algorithm& algorithm) {
  size_t bytes = 0;
  cuda::check_status(algorithm(nullptr, bytes));
  cuda::check_status(algorithm(context.scratch<char>(std::max<size_t>(bytes, 1)), bytes));
}

}  // namespace

void CudaContext::exclusive_sum(int64_t* data, int64_t count) {
  if (count == 0) {
    return;
  }
  run_with_scratch(*this, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, data, data, count, stream);
  });
}

CudaContext::Pairs CudaContext::sort_by_key(Pairs pairs, int64_t count, int key_bits) {
  if (count == 0 || key_bits == 0) {
    return pairs;
  }
  cub::DoubleBuffer<uint64_t> keys(pairs.keys, scratch<uint64_t>(count));
  cub::DoubleBuffer<int64_t> values(pairs.values, scratch<int64_t>(count));
  run_with_scratch(*this, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, values, count, 0, key_bits, stream);
  });
  return {keys.Current(), values.Current()};
}

}  // namespace sparseloom
