// A BLAS first repacks the rows of `x`, which for a narrow matrix costs about as much as the
// product. Here the rows are read as they lie, and the bias and the ReLU are done in registers.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/dense/narrow_linear_kernel.h>

#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

using Floats = Vec<float>;

/// The sums of a tile fill three quarters of AVX2's registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes<float>;

/// For each `kTileColumns` outputs: their biases, and then their weights of each input in turn.
std::vector<Floats> pack_panels(const NarrowLinearArgs& args) {
  const auto [rows, inputs, outputs] = args.shape;
  std::vector<Floats> panels(ceil_div(outputs, kTileColumns) * (1 + inputs) * kTileVectors,
                             Floats(0));
  for (int64_t output = 0; output < outputs; ++output) {
    float* column = reinterpret_cast<float*>(panels.data()) +
                    output / kTileColumns * (1 + inputs) * kTileColumns + output % kTileColumns;
    column[0] = args.bias[output];
    for (int64_t input = 0; input < inputs; ++input) {
      column[(1 + input) * kTileColumns] = args.weight[output * inputs + input];
    }
  }
  return panels;
}

/// Computes `rows` rows of one panel's outputs, and meanwhile requests the memory from `wanted` on.
template <int64_t rows>
C10_ALWAYS_INLINE void multiply_tile(const NarrowLinearArgs& args, int64_t first_row,
                                     int64_t first_output, const Floats* panel, const float* wanted,
                                     int64_t step) {
  const int64_t inputs = args.shape.inputs;
  const int64_t outputs = args.shape.outputs;
  Floats sums[rows * kTileVectors];
#pragma GCC unroll 12
  for (int64_t i = 0; i < rows * kTileVectors; ++i) {
    sums[i] = panel[i % kTileVectors];
  }
  const float* x = args.x + first_row * inputs;
#pragma GCC unroll 2
  for (const float* end = x + inputs; x < end; ++x, wanted += step) {
    panel += kTileVectors;
    __builtin_prefetch(wanted);
#pragma GCC unroll 12
    for (int64_t i = 0; i < rows * kTileVectors; ++i) {
      sums[i] =
          at::vec::fmadd(Floats(x[i / kTileVectors * inputs]), panel[i % kTileVectors], sums[i]);
    }
  }
  const Floats lowest(args.rectifies ? 0 : -std::numeric_limits<float>::infinity());
  float* out = args.out + first_row * outputs;
#pragma GCC unroll 12
  for (int64_t i = 0; i < rows * kTileVectors; ++i) {
    if (const int64_t output = first_output + i % kTileVectors * kLanes<float>; output < outputs) {
      at::vec::clamp_min(sums[i], lowest)
          .store(out + i / kTileVectors * outputs + output,
                 std::min(kLanes<float>, outputs - output));
    }
  }
}

template <int64_t rows>
C10_NOINLINE void multiply_rows(const NarrowLinearArgs args, int64_t first_row,
                                const Floats* panels) {
  const auto [all_rows, inputs, outputs] = args.shape;
  const int64_t step = ceil_div(rows, ceil_div(outputs, kTileColumns));
  const float* next_rows = args.x + (first_row + rows) * inputs;
  for (int64_t output = 0; output < outputs; output += kTileColumns) {
    multiply_tile<rows>(args, first_row, output, panels, next_rows, step);
    panels += (1 + inputs) * kTileVectors;
    next_rows += step * inputs;
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const NarrowLinearArgs& args) {
  const std::vector<Floats> panels = pack_panels(args);
  const LinearShape shape = args.shape;
  parallel_for_pieces(shape.rows, kTileRows, shape.row_cost(), [&](int64_t row, int64_t end) {
    for (; row + kTileRows <= end; row += kTileRows) {
      multiply_rows<kTileRows>(args, row, panels.data());
    }
    for (; row < end; ++row) {
      multiply_rows<1>(args, row, panels.data());
    }
  });
}

}  // namespace sparseloom
