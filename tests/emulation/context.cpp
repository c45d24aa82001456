// Stands in for torch's allocator and for CUB.
#include "context.h"

#include <algorithm>
#include <numeric>

namespace sparseloom {

void* testing::EmulatedContext::allocate(size_t bytes) {
  // As a float this is huge, and as an index far out of bounds.
  constexpr char kGarbage = 0x7e;
  return scratch_.emplace_back(bytes, kGarbage).data();
}

void CudaContext::exclusive_sum(int64_t* data, int64_t count) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += std::exchange(data[i], static_cast<int64_t>(sum));
  }
}

CudaContext::Pairs CudaContext::sort_by_key(Pairs pairs, int64_t count, int key_bits) {
  const uint64_t mask = key_bits == 64 ? ~uint64_t{0} : (uint64_t{1} << key_bits) - 1;
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t i) { return pairs.keys[i] & mask; });
  const Pairs sorted{scratch<uint64_t>(count), scratch<int64_t>(count)};
  for (int64_t i = 0; i < count; ++i) {
    sorted.keys[i] = std::exchange(pairs.keys[order[i]], ~uint64_t{0});
    sorted.values[i] = std::exchange(pairs.values[order[i]], -1);
  }
  return sorted;
}

}  // namespace sparseloom
