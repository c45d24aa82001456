#include "csrc/sparse/sum.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/edge_scores.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/sum_kernel.h"

namespace sparseloom {
namespace {

constexpr std::string_view kSum = "sum";

Axis axis_of(bool for_columns) { return for_columns ? Axis::Columns : Axis::Rows; }

at::Tensor sum_kernel(const Pattern& pattern, const at::Tensor& values, bool for_columns) {
  check_values({kSum, "values"}, values, pattern);
  at::Tensor out = empty_result(concat(dense_rows(pattern, axis_of(for_columns)), heads_of(values)),
                                values.options());
  if (!out.is_meta() && out.numel() > 0) {
    const auto [rows, order] = oriented(checked(kSum, pattern), for_columns);
    launch(out.device(), SumArgs{.crow = indices_of(rows.stored_crow()),
                                 .order = indices_of(order),
                                 .rows = rows.stored_crow().numel() - 1,
                                 .nnz = rows.nnz(),
                                 .heads = product(heads_of(values)),
                                 .dtype = dtype_of(values),
                                 .values = input_of(values.contiguous()),
                                 .out = output_of(out)});
  }
  return out;
}

at::Tensor sum_composed(const Pattern& pattern, const at::Tensor& values, bool for_columns) {
  check_values({kSum, "values"}, values, pattern);
  return scatter_entries(pattern, to_math(values), axis_of(for_columns)).to(values.dtype());
}

const PatternOp<decltype(sum_kernel)> sum_op("sparseloom::_sum");

struct SumFunction : torch::autograd::Function<SumFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern, const at::Tensor& values,
                            bool for_columns) {
    save_pattern(ctx, pattern);
    ctx->saved_data["for_columns"] = for_columns;
    return sum_op.below_autograd(pattern, values, for_columns);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Axis axis = axis_of(ctx->saved_data["for_columns"].toBool());
    return {{}, spread_to_entries(saved_pattern(ctx), grads[0], axis), {}};
  }
};

at::Tensor sum_over_batch(const Pattern& pattern, const at::Tensor& values) {
  const at::Tensor indices = pattern.indices();
  return to_math(values.new_zeros_symint(concat(pattern.sym_shape().slice(1), heads_of(values))))
      .index_put({indices[1], indices[2]}, to_math(values), /*accumulate=*/true)
      .to(values.dtype());
}

}  // namespace

at::Tensor sum_for_each(const Pattern& pattern, const at::Tensor& values, Axis axis) {
  return sum_op(pattern, values, axis == Axis::Columns);
}

at::Tensor sum(const CSR& a, int64_t dim) {
  const int64_t rank = std::ssize(a.pattern().sym_shape());
  const int64_t from_last = rank - wrap_dim(kSum, dim, rank);
  // Integers are summed in int64, as by torch.sum.
  const at::Tensor values = a.values().is_floating_point() ? a.values() : a.values().to(at::kLong);
  return from_last == 3 ? sum_over_batch(a.pattern(), values)
                        : sum_op(a.pattern(), values, /*for_columns=*/from_last == 2);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<sum_op, sum_kernel, sum_composed, SumFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor values, bool for_columns) -> Tensor");
}

}  // namespace sparseloom
