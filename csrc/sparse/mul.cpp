#include "csrc/sparse/mul.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/edge_scores.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/factor.h"
#include "csrc/sparse/mul_kernel.h"
#include "csrc/sparse/pattern_cache.h"

namespace sparseloom {
namespace {

constexpr std::string_view kMul = "sparse_matrix_mul";

bool is_per_matrix(const at::Tensor& b) { return b.sym_numel() != 1; }

void check_mul(const at::Tensor& crow, const at::Tensor& values, c10::SymIntArrayRef shape,
               const at::Tensor& b) {
  check_crow({kMul, "crow"}, crow, shape);
  check_values({kMul, "values"}, values, crow);
  check_factor({kMul, "b"}, b, values);
  const bool fits = is_per_matrix(b) ? shape.size() == 3 && b.sym_sizes().equals({shape[0], 1, 1})
                                     : b.dim() <= std::ssize(shape);
  TORCH_CHECK(fits, kMul, ": b must be a scalar, or [batch, 1, 1] for a batch, but has shape ",
              b.sym_sizes(), " for shape ", shape);
}

Runs runs_of(const at::Tensor& offsets, const at::Tensor& values, const at::Tensor& b) {
  return {.crow = indices_of(offsets),
          .count = b.numel(),
          .rows_per_run = (offsets.numel() - 1) / b.numel(),
          .nnz = values.size(0),
          .heads = product(heads_of(values))};
}

at::Tensor mul_kernel(const at::Tensor& crow, const at::Tensor& values, c10::SymIntArrayRef shape,
                      const at::Tensor& b) {
  check_mul(crow, values, shape, b);
  at::Tensor out = empty_result(values.sym_sizes(), values.options());
  if (out.is_meta()) {
    return out;
  }
  const at::Tensor offsets = checked_crow({kMul, "crow"}, crow, values.size(0));
  const at::Tensor factors = factor_for({kMul, "b"}, b, values).contiguous();
  if (out.numel() > 0 && b.numel() > 0) {
    launch(out.device(), MulArgs{runs_of(offsets, values, b), dtype_of(values),
                                 input_of(values.contiguous()), input_of(factors), output_of(out)});
  }
  return out;
}

/// The gradient of `b`, flat and in the math type.
at::Tensor mul_backward_kernel(const at::Tensor& crow, const at::Tensor& values,
                               c10::SymIntArrayRef shape, const at::Tensor& b,
                               const at::Tensor& grad) {
  check_mul(crow, values, shape, b);
  check_floating({kMul, "grad"}, grad);
  check_like({kMul, "grad"}, grad, "values", values);
  check_sizes({kMul, "grad"}, "shape", grad.sym_sizes(), values.sym_sizes());
  at::Tensor grad_b = to_math(values.new_zeros_symint({b.sym_numel()}));
  if (!grad.is_meta() && grad.numel() > 0 && b.numel() > 0) {
    const at::Tensor offsets = checked_crow({kMul, "crow"}, crow, values.size(0));
    launch(grad.device(), MulBackwardArgs{runs_of(offsets, values, b), dtype_of(values),
                                          input_of(values.contiguous()),
                                          input_of(grad.contiguous()), output_of(grad_b)});
  }
  return grad_b;
}

/// Which element of `b` each entry takes.
at::Tensor factor_index(const at::Tensor& crow, const at::Tensor& values, c10::SymIntArrayRef shape,
                        const at::Tensor& b) {
  const at::Tensor rows = entry_rows({kMul, "crow"}, crow, values.sym_size(0));
  return is_per_matrix(b) ? rows.div(shape[1], "floor") : at::zeros_like(rows);
}

at::Tensor mul_entries(const at::Tensor& values, const at::Tensor& factors) {
  return (values * over_heads(factors, values.dim())).to(values.dtype());
}

at::Tensor mul_composed(const at::Tensor& crow, const at::Tensor& values, c10::SymIntArrayRef shape,
                        const at::Tensor& b) {
  check_mul(crow, values, shape, b);
  const at::Tensor factors = factor_for({kMul, "b"}, b, values).flatten();
  return mul_entries(values, factors.index_select(0, factor_index(crow, values, shape, b)));
}

at::Tensor mul_backward_composed(const at::Tensor& crow, const at::Tensor& values,
                                 c10::SymIntArrayRef shape, const at::Tensor& b,
                                 const at::Tensor& grad) {
  const at::Tensor index = factor_index(crow, values, shape, b);
  return sum_by(to_math(grad) * values, index, b.sym_numel()).unsqueeze(-1).flatten(1).sum(1);
}

const Op<decltype(mul_kernel)> mul_op("sparseloom::sparse_matrix_mul");
const Op<decltype(mul_backward_kernel)> mul_backward_op("sparseloom::_mul_backward");

struct MulFunction : torch::autograd::Function<MulFunction> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& crow, const at::Tensor& values,
                            c10::SymIntArrayRef shape, const at::Tensor& b) {
    ctx->save_for_backward({crow, b.requires_grad() ? values : at::Tensor(), b});
    ctx->saved_data["shape"] = shape;
    return mul_op.below_autograd(crow, values, shape, b);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto& [crow, values, b, grad] = std::tie(saved[0], saved[1], saved[2], grads[0]);
    const std::vector<c10::SymInt> shape = ctx->saved_data["shape"].toSymIntVector();
    variable_list result(4);
    if (ctx->needs_input_grad(1)) {
      result[1] = mul_op(crow, grad, shape, b);
    }
    if (ctx->needs_input_grad(2)) {
      result[3] = like_factor(needs_composed_backward(grad)
                                  ? mul_backward_composed(crow, values, shape, b, grad)
                                  : mul_backward_op(crow, values, shape, b, grad),
                              b);
    }
    return result;
  }
};

/// To the kernel, each row is one matrix of a batch. That spares the CPU torch's broadcast, which
/// is slow over a few heads. Backward keeps a copy of the vector, as it does in the other products.
at::Tensor mul_rows(const Pattern& pattern, const at::Tensor& values, const at::Tensor& vector) {
  const c10::SymInt rows = vector.sym_numel();
  return mul_op(pattern.stored_crow(), values, Shape{rows, 1, pattern.sym_columns()},
                vector.reshape_symint({rows, 1, 1}).clone());
}

}  // namespace

at::Tensor aligned_factor(const at::Tensor& b, c10::SymIntArrayRef shape,
                          const at::Tensor& values) {
  check_factor({"mul", "b"}, b, values);
  TORCH_CHECK(at::is_expandable_to(b.sym_sizes(), shape),
              "mul: b must broadcast to the shape of A, ", shape,
              ", since the pattern cannot grow, but has shape ", b.sym_sizes());
  return factor_for({"mul", "b"}, b, values)
      .reshape_symint(concat(Shape(shape.size() - b.dim(), 1), b.sym_sizes()));
}

at::Tensor mul_at(const at::Tensor& values, const at::Tensor& indices, const at::Tensor& b) {
  auto coordinates = as_index_list(indices);
  for (int64_t dim = 0; dim < b.dim(); ++dim) {
    if (b.sym_size(dim) == 1) {
      coordinates.set(dim, at::zeros_like(indices[dim]));
    }
  }
  return mul_entries(values, b.index(coordinates));
}

at::Tensor mul_pairs(const at::Tensor& a_values, const at::Tensor& a_positions,
                     const at::Tensor& b_values, const at::Tensor& b_positions) {
  at::Tensor a = a_values.index_select(0, a_positions);
  at::Tensor b = b_values.index_select(0, b_positions);
  broadcast_heads(a, b);
  autocast_widest(a, b);
  check_like({"mul", "b"}, b, "A", a);
  check_sizes({"mul", "b"}, "the heads of A,", heads_of(b), heads_of(a));
  return a * b;
}

CSR mul(const CSR& a, const at::Tensor& b) {
  const Pattern& pattern = a.pattern();
  at::Tensor values = a.values();
  at::Tensor factor = b;
  if (b.dim() > 0) {
    autocast_widest(values, factor);
  }
  factor = aligned_factor(factor, pattern.sym_shape(), values);
  const bool same_for_rows = factor.sym_size(-2) == 1;
  const bool same_for_columns = factor.sym_size(-1) == 1;
  if (same_for_rows && same_for_columns) {
    return a.with_values(mul_op(pattern.stored_crow(), values, pattern.sym_shape(), factor));
  }
  if (same_for_rows || same_for_columns) {
    const Axis axis = same_for_columns ? Axis::Rows : Axis::Columns;
    const at::Tensor vector = factor.flatten(-2).expand_symint(dense_rows(pattern, axis));
    return a.with_values(axis == Axis::Rows && values.is_cpu()
                             ? mul_rows(pattern, values, vector)
                             : mul_entries(values, spread_to_entries(pattern, vector, axis)));
  }
  return a.with_values(mul_at(values, pattern.indices(), factor));
}

CSR mul(const CSR& a, const at::Scalar& b) {
  return a.with_values(mul_op(a.pattern().stored_crow(), a.values(), a.pattern().sym_shape(),
                              factor_for({"mul", "b"}, b, a.values())));
}

// Not by the reciprocal, whose gradient would be NaN at the zero degree of an empty row.
CSR div(const CSR& a, const at::Tensor& b) {
  const at::Tensor& values = a.values();
  const at::Tensor ones =
      at::ones_symint({values.sym_size(0)}, values.options().dtype(b.scalar_type()));
  const at::Tensor divisors =
      b.dim() == 0 ? b : over_heads(mul(a.with_values(ones), b).values(), values.dim());
  return a.with_values(values / divisors);
}

CSR mul(const CSR& a, const CSR& b) {
  if (a.pattern().has_repeats() || b.pattern().has_repeats()) {
    return mul(a.coalesce(), b.coalesce());
  }
  const auto [pattern, a_positions, b_positions] = intersection_of("mul", a.pattern(), b.pattern());
  return {pattern, mul_pairs(a.values(), a_positions, b.values(), b_positions)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<mul_op, mul_kernel, mul_composed, MulFunction>(
      library, "(Tensor crow, Tensor values, SymInt[] shape, Tensor b) -> Tensor");
  define_op<mul_backward_op, mul_backward_kernel>(
      library, "(Tensor crow, Tensor values, SymInt[] shape, Tensor b, Tensor grad) -> Tensor");
}

}  // namespace sparseloom
