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

/// The sums of the widest tile fill three quarters of the registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kMostVectors = kIsa == Isa::AVX512 ? 4 : 2;

/// For each `vectors` vectors of outputs: their biases, and then their weights of each input.
std::vector<Floats> pack_panels(const NarrowLinearArgs& args, int64_t vectors) {
  const auto [rows, inputs, outputs] = args.shape;
  const int64_t columns = vectors * kLanes<float>;
  std::vector<Floats> panels(ceil_div(outputs, columns) * (1 + inputs) * vectors, Floats(0));
  for (int64_t output = 0; output < outputs; ++output) {
    float* column = reinterpret_cast<float*>(panels.data()) +
                    output / columns * (1 + inputs) * columns + output % columns;
    column[0] = args.bias[output];
    for (int64_t input = 0; input < inputs; ++input) {
      column[(1 + input) * columns] = args.weight[output * inputs + input];
    }
  }
  return panels;
}

/// Computes `rows` rows of one panel's outputs, and meanwhile requests the memory from `wanted` on.
template <int64_t rows, int64_t vectors>
C10_ALWAYS_INLINE void multiply_tile(const NarrowLinearArgs& args, int64_t first_row,
                                     int64_t first_output, const Floats* panel, const float* wanted,
                                     int64_t step) {
  const int64_t inputs = args.shape.inputs;
  const int64_t outputs = args.shape.outputs;
  Floats sums[rows * vectors];
#pragma GCC unroll 24
  for (int64_t i = 0; i < rows * vectors; ++i) {
    sums[i] = panel[i % vectors];
  }
  const float* x = args.x + first_row * inputs;
#pragma GCC unroll 2
  for (const float* end = x + inputs; x < end; ++x, wanted += step) {
    panel += vectors;
    __builtin_prefetch(wanted);
#pragma GCC unroll 24
    for (int64_t i = 0; i < rows * vectors; ++i) {
      sums[i] = at::vec::fmadd(Floats(x[i / vectors * inputs]), panel[i % vectors], sums[i]);
    }
  }
  const Floats lowest(args.rectifies ? 0 : -std::numeric_limits<float>::infinity());
  float* out = args.out + first_row * outputs;
#pragma GCC unroll 24
  for (int64_t i = 0; i < rows * vectors; ++i) {
    if (const int64_t output = first_output + i % vectors * kLanes<float>; output < outputs) {
      at::vec::clamp_min(sums[i], lowest)
          .store(out + i / vectors * outputs + output, std::min(kLanes<float>, outputs - output));
    }
  }
}

template <int64_t rows, int64_t vectors>
C10_NOINLINE void multiply_rows(const NarrowLinearArgs args, int64_t first_row,
                                const Floats* panels) {
  constexpr int64_t kColumns = vectors * kLanes<float>;
  const auto [all_rows, inputs, outputs] = args.shape;
  const int64_t step = ceil_div(rows, ceil_div(outputs, kColumns));
  const float* next_rows = args.x + (first_row + rows) * inputs;
  for (int64_t output = 0; output < outputs; output += kColumns) {
    multiply_tile<rows, vectors>(args, first_row, output, panels, next_rows, step);
    panels += (1 + inputs) * vectors;
    next_rows += step * inputs;
  }
}

template <int64_t vectors>
void linear(const NarrowLinearArgs& args) {
  const LinearShape shape = args.shape;
  if constexpr (vectors > 1) {
    if (shape.outputs <= vectors / 2 * kLanes<float>) {
      return linear<vectors / 2>(args);
    }
  }
  const std::vector<Floats> panels = pack_panels(args, vectors);
  parallel_for_pieces(shape.rows, kTileRows, shape.row_cost(), [&](int64_t row, int64_t end) {
    for (; row + kTileRows <= end; row += kTileRows) {
      multiply_rows<kTileRows, vectors>(args, row, panels.data());
    }
    for (; row < end; ++row) {
      multiply_rows<1, vectors>(args, row, panels.data());
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const NarrowLinearArgs& args) {
  linear<kMostVectors>(args);
}

}  // namespace sparseloom
