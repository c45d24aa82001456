// Element types, and loads and stores of several elements at once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <limits>
#include <type_traits>

#include "csrc/core/cuda/context.h"
#include "csrc/core/dispatch.h"

namespace sparseloom::cuda {

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The math type. Convert to and from it with `static_cast`.
template <typename T>
using Math = std::conditional_t<kIsHalf<T>, float, T>;

/// The type for sums and products: the math type, but unsigned for integers, so that they wrap.
template <typename T>
using Wrapping =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, Math<T>>;

/// For `launch`: the `blocks` that a kernel has room for in float32, or two in float64.
template <typename T, int blocks>
constexpr int kResident = sizeof(Math<T>) > sizeof(float) ? 2 : blocks;

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// Element `i` of an array of T, in the math type.
template <typename T>
__device__ Math<T> read(const void* array, int64_t i) {
  return static_cast<Math<T>>(static_cast<const T*>(array)[i]);
}

template <typename T, typename Value>
__device__ void write(void* array, int64_t i, Value value) {
  static_cast<T*>(array)[i] = static_cast<T>(value);
}

inline constexpr DispatchFloating<__nv_bfloat16, __half> dispatch_floating;
inline constexpr DispatchAll<__nv_bfloat16, __half> dispatch_all;

/// Elements that move in one instruction, which faults unless their address is aligned.
template <typename T, int size>
struct alignas(sizeof(T) * size) Pack {
  T elements[size];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ const T& operator[](int i) const { return elements[i]; }
};

constexpr int kPackBytes = 16;

template <typename T>
constexpr int kPackSize = kPackBytes / sizeof(T);

/// Whether all pointers suit the widest pack. A view of a tensor may start anywhere.
template <typename... Pointers>
bool are_aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes == 0;
}

template <int size, typename T>
__device__ Pack<T, size> load_pack(const T* source) {
  return *reinterpret_cast<const Pack<T, size>*>(source);
}

template <int size, typename T>
__device__ void store_pack(T* destination, const Pack<T, size>& pack) {
  *reinterpret_cast<Pack<T, size>*>(destination) = pack;
}

}  // namespace sparseloom::cuda
