// A ReLU makes about half of the gradient zero, so both products are sparse ones. The gradient is
// taken in squares whose rows and columns each have a word of bits for their nonzero entries, and
// the other factor in panels that fit in L1. As in any sparse product, zero times infinity is zero.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/core/scratch.h>
#include <sparseloom/dense/fused_linear_kernel.h>

#include <bit>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

using Floats = Vec<float>;

constexpr int64_t kSide = 64;
constexpr int64_t kPanelVectors = kIsa == Isa::AVX512 ? 6 : 8;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes<float>;

/// Up to `kSide` rows of a matrix with up to `kSide` columns.
struct SparseRows {
  int64_t count = 0;
  std::array<uint64_t, kSide> nonzero{};
  alignas(kCacheLine) std::array<float, kSide * kSide> values{};

  void find_nonzero() {
    constexpr uint64_t kAllLanes = (uint64_t{1} << kLanes<float>)-1;
    for (int64_t row = 0; row < count; ++row) {
      uint64_t bits = 0;
      for (int64_t column = 0; column < kSide; column += kLanes<float>) {
        bits |= (load(&values[row * kSide + column]).zero_mask() ^ kAllLanes) << column;
      }
      nonzero[row] = bits;
    }
  }
};

/// A square of the gradient before the ReLU, padded with zeros.
struct Square {
  SparseRows by_row;
  SparseRows by_output;

  void read(const FusedLinearBackwardArgs& args, int64_t first_row, int64_t rows,
            int64_t first_output, float* grad_bias) {
    const int64_t stride = args.shape.outputs;
    const int64_t outputs = std::min(kSide, stride - first_output);
    if (rows < by_row.count || outputs < by_output.count) {
      by_row.values = by_output.values = {};
    }
    by_row.count = rows;
    by_output.count = outputs;
    for (int64_t column = 0; column < outputs; column += kLanes<float>) {
      const int64_t lanes = std::min(kLanes<float>, outputs - column);
      Floats sum = Floats::loadu(grad_bias + first_output + column, lanes);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = (first_row + row) * stride + first_output + column;
        Floats gradient = Floats::loadu(args.grad_out + at, lanes);
        __builtin_prefetch(args.grad_out + at + kSide * stride);
        if (args.rectified != nullptr) {
          __builtin_prefetch(args.rectified + at + kSide * stride);
          gradient = gradient & (Floats::loadu(args.rectified + at, lanes) != Floats(0));
        }
        store(&by_row.values[row * kSide + column], gradient);
        sum += gradient;
      }
      sum.store(grad_bias + first_output + column, lanes);
      for (int64_t row = 0; row < rows; row += kLanes<float>) {
        at::vec::transpose_mxn<float, kLanes<float>, kLanes<float>>(
            &by_row.values[row * kSide + column], kSide, &by_output.values[column * kSide + row],
            kSide);
      }
    }
    by_row.find_nonzero();
    by_output.find_nonzero();
  }
};

/// Copies `columns` columns of some rows into a panel, whose rows are `kPanelVectors` apart.
void pack_panel(const float* from, int64_t stride, int64_t rows, int64_t columns, Floats* panel) {
  const int64_t whole = columns / kLanes<float>;
  for (int64_t row = 0; row < rows; ++row, from += stride, panel += kPanelVectors) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < kPanelVectors; ++i) {
      if (i < whole) {
        panel[i] = load(from + i * kLanes<float>);
      }
    }
    if (const int64_t lanes = columns % kLanes<float>; lanes > 0) {
      panel[whole] = load_first(from + whole * kLanes<float>, lanes);
    }
  }
}

struct Target {
  float* rows;
  int64_t stride;
  int64_t columns;
  bool adds;
  /// Rows of the same shape, to be requested from memory meanwhile.
  const float* wanted;
};

template <int64_t vectors>
C10_NOINLINE void multiply(const SparseRows& sparse, const Floats* panel, const Target target) {
  constexpr int64_t kLast = (vectors - 1) * kLanes<float>;
  const int64_t last_lanes = target.columns - kLast;
  for (int64_t row = 0, count = sparse.count; row < count; ++row) {
    float* out = target.rows + row * target.stride;
    prefetch(target.wanted + row * target.stride, kPanelColumns + 1);
    Floats sums[vectors];
#pragma GCC unroll 12
    for (int64_t i = 0; i < vectors; ++i) {
      sums[i] = target.adds ? Floats::loadu(out + i * kLanes<float>,
                                            i + 1 < vectors ? kLanes<float> : last_lanes)
                            : Floats(0);
    }
    const float* values = &sparse.values[row * kSide];
    for (uint64_t left = sparse.nonzero[row]; left != 0; left &= left - 1) {
      const uint64_t entry = std::countr_zero(left);
      const Floats factor(values[entry]);
      const Floats* other = panel + entry * kPanelVectors;
      asm("" : "+r"(other));  // An address of two registers would cost Intel's cores a step more.
#pragma GCC unroll 12
      for (int64_t i = 0; i < vectors; ++i) {
        sums[i] = at::vec::fmadd(factor, other[i], sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int64_t i = 0; i < vectors; ++i) {
      sums[i].store(out + i * kLanes<float>, i + 1 < vectors ? kLanes<float> : last_lanes);
    }
  }
}

template <int64_t most = kPanelVectors>
void multiply_panel(const SparseRows& sparse, const Floats* panel, const Target& target) {
  if constexpr (most > 1) {
    if (target.columns <= (most - 1) * kLanes<float>) {
      return multiply_panel<most - 1>(sparse, panel, target);
    }
  }
  multiply<most>(sparse, panel, target);
}

/// A panel of all outputs for each `kPanelColumns` inputs.
Scratch<Floats> pack_weight(const FusedLinearBackwardArgs& args) {
  const auto [rows, inputs, outputs] = args.shape;
  Scratch<Floats> panels =
      make_scratch<Floats>(ceil_div(inputs, kPanelColumns) * outputs * kPanelVectors);
  for (int64_t input = 0; input < inputs; input += kPanelColumns) {
    pack_panel(args.weight + input, inputs, outputs, std::min(kPanelColumns, inputs - input),
               &panels[input / kPanelColumns * outputs * kPanelVectors]);
  }
  return panels;
}

void backward_part(const FusedLinearBackwardArgs& args, const Floats* weight, int64_t part) {
  const auto [all_rows, inputs, outputs] = args.shape;
  float* grad_weight = args.grad_weights + part * outputs * inputs;
  float* grad_bias = args.grad_biases + part * outputs;
  std::fill_n(grad_bias, outputs, 0);
  const auto square = std::make_unique<Square>();
  std::vector<Floats> x_panel(kSide * kPanelVectors);

  const int64_t first = all_rows * part / args.parts;
  const int64_t end = all_rows * (part + 1) / args.parts;
  if (first == end) {
    std::fill_n(grad_weight, outputs * inputs, 0);
  }
  for (int64_t row = first; row < end; row += kSide) {
    const int64_t rows = std::min(kSide, end - row);
    for (int64_t output = 0; output < outputs; output += kSide) {
      square->read(args, row, rows, output, grad_bias);
      for (int64_t input = 0; input < inputs; input += kPanelColumns) {
        const int64_t columns = std::min(kPanelColumns, inputs - input);
        const int64_t at = row * inputs + input;
        const int64_t next = input + columns < inputs ? at + columns : (row + kSide) * inputs;
        pack_panel(args.x + at, inputs, rows, columns, x_panel.data());
        multiply_panel(
            square->by_output, x_panel.data(),
            {grad_weight + output * inputs + input, inputs, columns, row > first, args.x + next});
        if (args.grad_x != nullptr) {
          multiply_panel(square->by_row,
                         weight + (input / kPanelColumns * outputs + output) * kPanelVectors,
                         {args.grad_x + at, inputs, columns, output > 0, args.grad_x + next});
        }
      }
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const FusedLinearBackwardArgs& args) {
  const Scratch<Floats> weight = args.grad_x != nullptr ? pack_weight(args) : nullptr;
  const int64_t cost = args.shape.rows / args.parts * args.shape.row_cost();
  parallel_for_pieces(args.parts, 1, cost, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      backward_part(args, weight.get(), part);
    }
  });
}

}  // namespace sparseloom
