// Stands in for CUDA's header, so that kernels compile as C++ and run on scheduler.cpp.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <source_location>
#include <type_traits>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __grid_constant__ &  // NOLINT(bugprone-macro-parentheses): makes the parameter a reference
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

using Site = std::source_location;

/// Runs `thread` for every thread of the grid. Throws std::logic_error on a launch that a GPU would
/// refuse, and if only part of a warp or block reaches a shuffle or barrier.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

/// Waits for the whole warp. Gives the `value` of each lane, then a ballot of their lowest bits.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, Site site);

/// Waits for the whole block, and counts the threads whose `vote` is true.
int count_in_block(bool vote, Site site);

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

template <typename T>
T shuffle(unsigned mask, T value, int source, Site site) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4 && sizeof(T) <= 8);
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const uint64_t* values = exchange_in_warp(mask, std::bit_cast<Bits>(value), site);
  return std::bit_cast<T>(static_cast<Bits>(values[source]));
}

}  // namespace emulation

#define EMULATION_SITE emulation::Site site = emulation::Site::current()

inline void __syncthreads(EMULATION_SITE) { emulation::count_in_block(false, site); }
inline int __syncthreads_or(int vote, EMULATION_SITE) {
  return emulation::count_in_block(vote != 0, site) > 0;
}
inline int __syncthreads_count(int vote, EMULATION_SITE) {
  return emulation::count_in_block(vote != 0, site);
}
inline void __syncwarp(unsigned mask = ~0U, EMULATION_SITE) {
  emulation::exchange_in_warp(mask, 0, site);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, EMULATION_SITE) {
  return emulation::shuffle(mask, value, (emulation::lane() & -width) + (source & (width - 1)),
                            site);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, EMULATION_SITE) {
  return emulation::shuffle(mask, value, (emulation::lane() ^ distance) % 32, site);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32, EMULATION_SITE) {
  const int lane = emulation::lane();
  return emulation::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane,
                            site);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32, EMULATION_SITE) {
  const int lane = emulation::lane();
  return emulation::shuffle(mask, value, lane % width >= distance ? lane - distance : lane, site);
}

inline unsigned __ballot_sync(unsigned mask, int vote, EMULATION_SITE) {
  const uint64_t* votes = emulation::exchange_in_warp(mask, vote != 0, site);
  return static_cast<unsigned>(votes[32]);
}
inline int __any_sync(unsigned mask, int vote, EMULATION_SITE) {
  return __ballot_sync(mask, vote, site) != 0;
}
inline int __all_sync(unsigned mask, int vote, EMULATION_SITE) {
  return __ballot_sync(mask, vote, site) == mask;
}

#undef EMULATION_SITE

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline void __threadfence() {}
inline void __threadfence_system() {}

// Floating-point atomics are left out, since they would make results depend on timing.
template <typename T>
concept AtomicInteger =
    std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>;

template <AtomicInteger T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}
template <AtomicInteger T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address | value);
}
template <AtomicInteger T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value < *address ? value : *address);
}
template <AtomicInteger T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <typename... Params, typename... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  static_assert((std::is_trivially_copyable_v<Args> && ...));
  emulation::run_on_device({std::as_bytes(std::span(&args, 1))...}, [&] {
    emulation::run_grid(config->gridDim, config->blockDim, [&] { kernel(args...); });
  });
  return cudaSuccess;
}
