// A BLAS first repacks the rows of `x`, which for a narrow matrix costs about as much as the
// product. Here the rows are read as they lie, and the bias and the ReLU are done in registers.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/core/scratch.h>
#include <sparseloom/dense/fused_linear_kernel.h>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

using Floats = Vec<float>;

/// The sums of the widest tile fill three quarters of the registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kMostVectors = kIsa == Isa::AVX512 ? 4 : 2;

/// For each `vectors` vectors of outputs: their biases, and then their weights of each input.
Scratch<Floats> pack_panels(const FusedLinearArgs& args, int64_t vectors) {
  const auto [rows, inputs, outputs] = args.shape;
  const int64_t columns = vectors * kLanes<float>;
  const int64_t panel_size = (1 + inputs) * vectors;
  Scratch<Floats> panels = make_scratch<Floats>(ceil_div(outputs, columns) * panel_size);
  if (outputs % columns != 0) {
    std::fill_n(&panels[outputs / columns * panel_size], panel_size, Floats(0));
  }
  for (int64_t output = 0; output < outputs; output += kLanes<float>) {
    float* biases =
        reinterpret_cast<float*>(&panels[output / columns * panel_size]) + output % columns;
    const int64_t lanes = std::min(kLanes<float>, outputs - output);
    std::copy_n(args.bias + output, lanes, biases);
    const float* from = args.weight + output * inputs;
    float* to = biases + columns;
    int64_t input = 0;
    for (; lanes == kLanes<float> && input + lanes <= inputs; input += lanes) {
      at::vec::transpose_mxn<float, kLanes<float>, kLanes<float>>(from + input, inputs,
                                                                  to + input * columns, columns);
    }
    for (; input < inputs; ++input) {
      for (int64_t lane = 0; lane < lanes; ++lane) {
        to[input * columns + lane] = from[lane * inputs + input];
      }
    }
  }
  return panels;
}

/// Computes `rows` rows of one panel's outputs, and meanwhile requests the memory from `wanted` on.
template <int64_t rows, int64_t vectors>
C10_ALWAYS_INLINE void multiply_tile(const FusedLinearArgs& args, int64_t first_row,
                                     int64_t first_output, const Floats* panel, const float* wanted,
                                     int64_t step) {
  const int64_t inputs = args.shape.inputs;
  const int64_t outputs = args.shape.outputs;
  // Not a loop: the compiler would first clear the array in memory, with a call.
  auto sums = [&]<size_t... i>(std::index_sequence<i...>) {
    return std::array{panel[i % vectors]...};
  }(std::make_index_sequence<rows * vectors>());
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
C10_NOINLINE void multiply_rows(const FusedLinearArgs args, int64_t first_row,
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
void linear(const FusedLinearArgs& args) {
  const LinearShape shape = args.shape;
  if constexpr (vectors > 1) {
    if (shape.outputs <= vectors / 2 * kLanes<float>) {
      return linear<vectors / 2>(args);
    }
  }
  const Scratch<Floats> panels = pack_panels(args, vectors);
  parallel_for_pieces(shape.rows, kTileRows, shape.row_cost(), [&](int64_t row, int64_t end) {
    for (; row + kTileRows <= end; row += kTileRows) {
      multiply_rows<kTileRows, vectors>(args, row, panels.get());
    }
    for (; row < end; ++row) {
      multiply_rows<1, vectors>(args, row, panels.get());
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const FusedLinearArgs& args) {
  linear<kMostVectors>(args);
}

}  // namespace sparseloom
