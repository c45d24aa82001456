#include "csrc/sparse/matmul.h"

#include <ATen/Parallel.h>
#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/matmul_kernel.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/sampled_matmul.h"
#include "csrc/sparse/scatter_kernel.h"

namespace sparseloom {
namespace {

constexpr std::string_view kMatmul = "matmul";

Axis input_axis(bool transpose) { return transpose ? Axis::Rows : Axis::Columns; }
Axis output_axis(bool transpose) { return input_axis(!transpose); }

/// Returns the sizes of the product.
Shape check_matmul(const Pattern& pattern, const at::Tensor& values, const at::Tensor& x,
                   bool transpose) {
  check_values({kMatmul, "A"}, values, pattern);
  check_floating({kMatmul, "A"}, values);
  check_dense({kMatmul, "X"}, x, pattern, input_axis(transpose), /*trailing=*/1);
  check_like({kMatmul, "X"}, x, "A", values);
  check_sizes({kMatmul, "X"}, "the heads of A,", heads_of(x, pattern), heads_of(values));
  const Shape rows = dense_rows(pattern, output_axis(transpose));
  return concat(rows, x.sym_sizes().slice(rows.size()));
}

/// Fills `out`, and `dots` if there is a `y`; see MatmulArgs.
void launch_matmul(const Transposed& walk, const at::Tensor& values, const at::Tensor& x,
                   const at::Tensor& out, const at::Tensor& y = {}, const at::Tensor& dots = {}) {
  launch(out.device(), MatmulArgs{.pattern = view_of(walk.pattern),
                                  .order = indices_of(walk.order),
                                  .heads = product(heads_of(values)),
                                  .dim = x.size(-1),
                                  .dtype = dtype_of(x),
                                  .values = input_of(values.contiguous()),
                                  .x = input_of(x.contiguous()),
                                  .out = output_of(out),
                                  .y = y.defined() ? input_of(y.contiguous()) : nullptr,
                                  .dots = output_of(dots)});
}

at::Tensor matmul_kernel(const Pattern& pattern, const at::Tensor& values, const at::Tensor& x,
                         bool transpose) {
  at::Tensor out = empty_result(check_matmul(pattern, values, x, transpose), x.options());
  if (!out.is_meta() && out.numel() > 0) {
    launch_matmul(oriented(checked(kMatmul, pattern), transpose), values, x, out);
  }
  return out;
}

/// Whether `x` has the several narrow heads of graph attention, and the rest that a scatter needs.
bool suits_scatter(const PatternView& pattern, int64_t heads, const at::Tensor& x) {
  constexpr int64_t kMostHeadBytes = 64;
  const int64_t head_bytes = x.size(-1) * x.element_size();
  return x.is_cpu() && x.element_size() >= 4 && heads % 4 == 0 && head_bytes <= kMostHeadBytes &&
         is_scatter_faster(pattern, heads * head_bytes, at::get_num_threads());
}

/// The gradients of `values` and `x`, in one pass.
std::tuple<at::Tensor, at::Tensor> matmul_backward_kernel(const Pattern& pattern,
                                                          const at::Tensor& values,
                                                          const at::Tensor& x, bool transpose,
                                                          const at::Tensor& grad) {
  check_sizes({kMatmul, "grad"}, "shape", grad.sym_sizes(),
              check_matmul(pattern, values, x, transpose));
  check_like({kMatmul, "grad"}, grad, "X", x);
  const at::Tensor grad_values = empty_result(values.sym_sizes(), x.options());
  const at::Tensor grad_x = empty_result(x.sym_sizes(), x.options());
  if (x.is_meta() || x.numel() == 0) {
    return {grad_values.zero_(), grad_x};
  }
  const Pattern valid = checked(kMatmul, pattern);
  const int64_t heads = product(heads_of(values));
  if (!transpose && suits_scatter(view_of(valid), heads, x)) {
    launch_on_cpu(MatmulScatterArgs{.pattern = view_of(valid),
                                    .heads = heads,
                                    .dim = x.size(-1),
                                    .dtype = dtype_of(x),
                                    .values = input_of(values.contiguous()),
                                    .x = input_of(x.contiguous()),
                                    .grad = input_of(grad.contiguous()),
                                    .grad_values = output_of(grad_values),
                                    .grad_x = output_of(grad_x)});
  } else {
    launch_matmul(oriented(valid, !transpose), values, grad, grad_x, x, grad_values);
  }
  return {grad_values, grad_x};
}

at::Tensor matmul_composed(const Pattern& pattern, const at::Tensor& values, const at::Tensor& x,
                           bool transpose) {
  check_matmul(pattern, values, x, transpose);
  const at::Tensor terms =
      to_math(values).unsqueeze(-1) * gather_entries(pattern, to_math(x), input_axis(transpose));
  return scatter_entries(pattern, terms, output_axis(transpose)).to(x.dtype());
}

const PatternOp<decltype(matmul_kernel)> matmul_op("sparseloom::_matmul");
const PatternOp<decltype(matmul_backward_kernel)> matmul_backward_op(
    "sparseloom::_matmul_backward");

struct MatmulFunction : torch::autograd::Function<MatmulFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern, const at::Tensor& values,
                            const at::Tensor& x, bool transpose) {
    save_pattern(ctx, pattern);
    ctx->saved_data["transpose"] = transpose;
    ctx->save_for_backward(
        {x.requires_grad() ? values : at::Tensor(), values.requires_grad() ? x : at::Tensor()});
    return matmul_op.below_autograd(pattern, values, x, transpose);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto& [values, x, grad] = std::tie(saved[0], saved[1], grads[0]);
    const Pattern pattern = saved_pattern(ctx);
    const bool transpose = ctx->saved_data["transpose"].toBool();
    variable_list result(4);
    if (ctx->needs_input_grad(0) && ctx->needs_input_grad(1) && !needs_composed_backward(grad)) {
      std::tie(result[1], result[2]) = matmul_backward_op(pattern, values, x, transpose, grad);
      return result;
    }
    if (ctx->needs_input_grad(0)) {
      result[1] = transpose ? entry_dots(pattern, x, grad) : entry_dots(pattern, grad, x);
    }
    if (ctx->needs_input_grad(1)) {
      result[2] = matmul_op(pattern, values, grad, !transpose);
    }
    return result;
  }
};

}  // namespace

at::Tensor matmul(const Pattern& pattern, const at::Tensor& values, const at::Tensor& x,
                  bool transpose) {
  return matmul_op(pattern, values, x, transpose);
}

at::Tensor matmul(const CSR& a, const at::Tensor& x) {
  const Pattern& pattern = a.pattern();
  const int64_t first_head = std::ssize(pattern.sym_shape()) - 1;
  if (x.dim() == first_head) {
    return matmul(a, x.unsqueeze(-1)).squeeze(-1);
  }
  const at::Tensor values = autocast_product(a.values());
  at::Tensor dense = autocast_product(x);
  if (values.dim() == 1 && x.dim() > first_head + 1) {
    // Heads that share their weights are just more columns.
    return matmul_op(pattern, values, dense.flatten(first_head), /*transpose=*/false)
        .unflatten_symint(first_head, x.sym_sizes().slice(first_head));
  }
  if (values.dim() > 1 && x.dim() == first_head + 1) {
    dense = with_heads(dense, first_head, heads_of(values));
  }
  return matmul_op(pattern, values, dense, /*transpose=*/false);
}

at::Tensor matmul(const at::Tensor& x, const CSR& a) {
  const Pattern& pattern = a.pattern();
  TORCH_CHECK(a.values().dim() == 1, kMatmul, ": in X @ A, A must have no heads, but its values ",
              "have shape ", a.values().sym_sizes());
  TORCH_CHECK(
      (pattern.is_batched() ? x.dim() == 3 : x.dim() > 0) && x.sym_size(-1) == pattern.sym_rows(),
      kMatmul, ": in X @ A, X must have shape [", pattern.is_batched() ? "B, rows" : "...", ", ",
      pattern.sym_rows(), "], but has ", x.sym_sizes());
  const at::Tensor rows = pattern.is_batched() ? x : x.unsqueeze(0).flatten(0, -2);
  const at::Tensor out = matmul_op(pattern, autocast_product(a.values()),
                                   autocast_product(rows).mT(), /*transpose=*/true);
  return out.mT().contiguous().view_symint(
      concat(x.sym_sizes().slice(0, x.dim() - 1), pattern.sym_columns()));
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<matmul_op, matmul_kernel, matmul_composed, MatmulFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor values, Tensor x, bool transpose) -> Tensor");
  define_op<matmul_backward_op, matmul_backward_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA
      ", Tensor values, Tensor x, bool transpose, Tensor grad) -> (Tensor, Tensor)");
}

}  // namespace sparseloom
