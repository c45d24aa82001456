// What kernels of both devices share. No torch header may be included here.
//
// A kernel is named by the struct of its arguments: plain pointers and sizes, all contiguous.
// Its file in cpu/ specialises `run_cpu`, its file in cuda/ specialises `run_cuda`, and
// `launch` (launch.h) picks between them.
#pragma once

#include <sparseloom/detail/macros.h>

#include <cstdint>

namespace sparseloom {

/// Kernels compute on the 16-bit floats in float32, which is called their math type.
enum class Dtype { Float32, Float64, BFloat16, Float16, UInt8, Int8, Int16, Int32, Int64 };

/// An int32 or int64 array. The branch is always predicted, and halves the number of templates.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;

  SPARSELOOM_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct MutableIndices {
  void* data = nullptr;
  bool is_64_bit = false;

  SPARSELOOM_HOST_DEVICE void set(int64_t i, int64_t value) const {
    if (is_64_bit) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
};

/// The row that holds `entry`: the last of `rows` rows that starts at or before it.
SPARSELOOM_HOST_DEVICE inline int64_t row_of(Indices crow, int64_t rows, int64_t entry) {
  int64_t low = 0;
  int64_t high = rows;
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    (crow[middle] <= entry ? low : high) = middle;
  }
  return low;
}

SPARSELOOM_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int kCacheLine = 64;  // of a CPU, in bytes

enum class Isa { DEFAULT, AVX2, AVX512 };

template <Isa isa, typename Args>
void run_cpu(const Args& args);

struct CudaContext;

template <typename Args>
void run_cuda(const Args& args, CudaContext& context);

}  // namespace sparseloom
