// Stands in for CUB. Each call counts as one launch.
#include <algorithm>
#include <numeric>
#include <vector>

#include "csrc/core/cuda/context.h"

namespace sparseloom {

void CudaContext::exclusive_sum(int64_t* data, int64_t count) {
  emulation::run_on_device({}, [&] {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      sum += std::exchange(data[i], static_cast<int64_t>(sum));
    }
  });
}

CudaContext::Pairs CudaContext::sort_by_key(Pairs pairs, int64_t count, int key_bits) {
  const uint64_t mask = key_bits == 64 ? ~uint64_t{0} : (uint64_t{1} << key_bits) - 1;
  const Pairs sorted{scratch<uint64_t>(count), scratch<int64_t>(count)};
  emulation::run_on_device({}, [&] {
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return pairs.keys[i] & mask; });
    for (int64_t i = 0; i < count; ++i) {
      sorted.keys[i] = std::exchange(pairs.keys[order[i]], ~uint64_t{0});
      sorted.values[i] = std::exchange(pairs.values[order[i]], -1);
    }
  });
  return sorted;
}

}  // namespace sparseloom
