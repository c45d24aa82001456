// Picks the form of a kernel that gathers (gather.cuh), and runs it on every row.
#pragma once

#include "csrc/sparse/cuda/gather.cuh"

namespace sparseloom::cuda {

/// The dense operands of one kernel.
struct Operands {
  Dtype dtype;
  int64_t heads;
  int64_t dim;         // of the longest vector that is read
  int64_t out_dim;     // of the longest that is written, or 0
  int64_t common_dim;  // which divides every dim
  bool are_aligned;
};

namespace detail {

template <typename Form, typename Op>
struct GatherRow {
  static constexpr Join kJoin = Op::kJoin;
  PatternView pattern;
  FeatureLayout layout;
  Op op;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    Gather<Form, Op::template kEntries<Form>, is_block> gather(pattern, layout, team, row, tile);
    op(gather);
  }
};

/// With these limits, the address of a gathered vector takes one instruction.
inline void check_limits(const PatternView& pattern, const Operands& operands) {
  const auto check = [](const std::string& what, int64_t size, int bits) {
    if (size >> bits != 0) {
      throw std::runtime_error("sparseloom: on CUDA, a product or an attention needs " + what +
                               " below 2^" + std::to_string(bits) + ", but got " +
                               std::to_string(size));
    }
  };
  check("rows and columns", std::max(pattern.rows, pattern.columns), 32);
  check("heads * dim", operands.heads * std::max<int64_t>(operands.dim, 1), 29);
}

template <typename Form, typename Op>
void gather_in_form(CudaContext& context, const PatternView& pattern, const Operands& operands,
                    const Op& op) {
  const int head_lane_bits = lane_bits(operands.dim / Form::kPack);
  const int head_bits = std::min(lane_bits(operands.heads), kWarpBits - head_lane_bits);
  const int64_t feature_tiles =
      std::max<int64_t>(ceil_div(operands.out_dim, Form::kPack << head_lane_bits), 1);
  const Tiling tiling{head_lane_bits + head_bits,
                      ceil_div(operands.heads, 1 << head_bits) * feature_tiles};
  const FeatureLayout layout{operands.heads, head_lane_bits, feature_tiles};
  for_each_row<Op::template kResidentRows<Form>>(context, pattern.crow, pattern.flat_rows(),
                                                 pattern.nnz, tiling,
                                                 GatherRow<Form, Op>{pattern, layout, op});
}

}  // namespace detail

/// Calls `op(gather)` on the device for every row and tile. For each form, `Op::kEntries` is how
/// many entries a thread takes at a time, and `Op::kResidentRows` is as for `launch`.
template <typename Op>
void gather_rows(CudaContext& context, const PatternView& pattern, const Operands& operands,
                 const Op& op) {
  detail::check_limits(pattern, operands);
  dispatch_floating(operands.dtype, [&]<typename T>() {
    constexpr int kPack = kPackSize<T>;
    if (!operands.are_aligned || operands.common_dim % kPack != 0) {
      detail::gather_in_form<Form<T, 1, true>>(context, pattern, operands, op);
    } else if (operands.dim > kPack * kWarpSize) {
      detail::gather_in_form<Form<T, kPack, true>>(context, pattern, operands, op);
    } else {
      detail::gather_in_form<Form<T, kPack, false>>(context, pattern, operands, op);
    }
  });
}

}  // namespace sparseloom::cuda
