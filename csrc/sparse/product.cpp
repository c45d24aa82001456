// The values of a product C = A @ B of sparse matrices.
//
// The sum of a[i, k] * b[k, j] * c[i, j] is linear in each matrix. The op gives its derivative by
// one of them, from the other two. That is the product, either gradient, and all their derivatives.
#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/product_kernel.h"
#include "csrc/sparse/product_pattern.h"

namespace sparseloom {
namespace {

enum ProductSide : int64_t { kLeft, kRight, kResult };

/// The sides of the op's two values, for each side that it gives.
constexpr std::array<std::array<ProductSide, 2>, 3> kOtherSides{
    {{kRight, kResult}, {kLeft, kResult}, {kLeft, kRight}}};

struct ProductOperands {
  std::array<Pattern, 3> patterns;
  std::array<at::Tensor, 3> values;

  ProductOperands(const Pattern& a, const at::Tensor& b_crow, const at::Tensor& b_col,
                  c10::SymIntArrayRef b_shape, const at::Tensor& c_crow, const at::Tensor& c_col,
                  const at::Tensor& first, const at::Tensor& second, int64_t side)
      : patterns{a, Pattern::from_stored(b_crow, b_col, b_shape), a} {
    TORCH_CHECK(side >= kLeft && side <= kResult, "matmul: side is unknown");
    patterns[kResult] = Pattern::from_stored(c_crow, c_col, check_factors(a, patterns[kRight]));
    check_same_device({"matmul", "c_col"}, c_col, b_col);
    const auto [first_side, second_side] = kOtherSides[side];
    check_values({"matmul", "A"}, values[first_side] = first, patterns[first_side]);
    check_values({"matmul", "B"}, values[second_side] = second, patterns[second_side]);
    check_floating({"matmul", "A"}, first);
    check_like({"matmul", "B"}, second, "A", first);
    check_sizes({"matmul", "B"}, "the heads of A,", heads_of(second), heads_of(first));
  }
};

at::Tensor product_kernel(const Pattern& a_pattern, const at::Tensor& b_crow,
                          const at::Tensor& b_col, c10::SymIntArrayRef b_shape,
                          const at::Tensor& c_crow, const at::Tensor& c_col,
                          const at::Tensor& first, const at::Tensor& second, int64_t side) {
  auto [patterns, values] =
      ProductOperands(a_pattern, b_crow, b_col, b_shape, c_crow, c_col, first, second, side);
  const Shape sizes = concat(patterns[side].sym_nnz(), heads_of(first));
  if (first.is_meta()) {
    return empty_result(sizes, first.options());
  }
  for (const ProductSide given : kOtherSides[side]) {
    values[given] = to_math(values[given]).contiguous();
  }
  at::Tensor out = empty_result(sizes, values[kOtherSides[side][0]].options());
  const Pattern a = checked("matmul", patterns[kLeft], "a_");
  const Pattern b = checked("matmul", patterns[kRight], "b_");
  const Pattern c = checked("matmul", patterns[kResult], "c_", Repeats::Refused);
  const auto views = [&](const Pattern& left, const Pattern& right, const Pattern& result) {
    return ProductPatterns{view_of(left), view_of(right), view_of(result), product(heads_of(out)),
                           dtype_of(out)};
  };
  if (side == kResult) {
    launch(out.device(), ProductArgs{views(a, b, c), input_of(values[kLeft]),
                                     input_of(values[kRight]), output_of(out)});
  } else if (side == kLeft) {
    launch(out.device(), ProductBackwardArgs{views(a, b, c), input_of(values[kResult]),
                                             input_of(values[kRight]), output_of(out)});
  } else {
    const Transposed a_t = transposed_for_kernel(a);
    const Transposed b_t = transposed_for_kernel(b);
    const Transposed c_t = transposed_for_kernel(c);
    launch(out.device(), ProductBackwardArgs{views(b_t.pattern, a_t.pattern, c_t.pattern),
                                             input_of(permute(values[kResult].detach(), c_t.order)),
                                             input_of(permute(values[kLeft].detach(), a_t.order)),
                                             output_of(out)});
    out = unpermute(out, b_t.order);
  }
  return out.to(first.dtype());
}

at::Tensor product_composed(const Pattern& a, const at::Tensor& b_crow, const at::Tensor& b_col,
                            c10::SymIntArrayRef b_shape, const at::Tensor& c_crow,
                            const at::Tensor& c_col, const at::Tensor& first,
                            const at::Tensor& second, int64_t side) {
  const auto [patterns, values] =
      ProductOperands(a, b_crow, b_col, b_shape, c_crow, c_col, first, second, side);
  const Pattern& c = patterns[kResult];
  const ProductTerms terms = product_terms(a, patterns[kRight], 0, a.sym_nnz());
  const at::Tensor places = dense_index(c, Axis::Rows) * c.sym_columns() + c_col;
  const std::array positions{terms.a_positions, terms.b_positions,
                             at::searchsorted(places, terms.places)};
  const auto [first_side, second_side] = kOtherSides[side];
  const at::Tensor products = to_math(first).index_select(0, positions[first_side]) *
                              to_math(second).index_select(0, positions[second_side]);
  return sum_by(products, positions[side], patterns[side].sym_nnz()).to(first.dtype());
}

const PatternOp<decltype(product_kernel)> product_op("sparseloom::_product");

struct ProductFunction : torch::autograd::Function<ProductFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& a, const at::Tensor& b_crow,
                            const at::Tensor& b_col, c10::SymIntArrayRef b_shape,
                            const at::Tensor& c_crow, const at::Tensor& c_col,
                            const at::Tensor& first, const at::Tensor& second, int64_t side) {
    save_pattern(ctx, a);
    ctx->saved_data["indices"] = variable_list{b_crow, b_col, c_crow, c_col};
    ctx->saved_data["b_shape"] = b_shape;
    ctx->saved_data["side"] = side;
    ctx->save_for_backward({first, second});
    return product_op.below_autograd(a, b_crow, b_col, b_shape, c_crow, c_col, first, second, side);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const variable_list indices = ctx->saved_data["indices"].toTensorVector();
    const int64_t side = ctx->saved_data["side"].toInt();
    std::array<at::Tensor, 3> values;
    values[side] = grads[0];
    values[kOtherSides[side][0]] = saved[0];
    values[kOtherSides[side][1]] = saved[1];
    variable_list result(9);
    for (const int i : {0, 1}) {
      if (const ProductSide wanted = kOtherSides[side][i]; saved[i].requires_grad()) {
        result[6 + i] =
            product_op(saved_pattern(ctx), indices[0], indices[1],
                       ctx->saved_data["b_shape"].toSymIntVector(), indices[2], indices[3],
                       values[kOtherSides[wanted][0]], values[kOtherSides[wanted][1]], wanted);
      }
    }
    return result;
  }
};

}  // namespace

CSR matmul(const CSR& a, const CSR& b) {
  at::Tensor left = autocast_product(a.values());
  at::Tensor right = autocast_product(b.values());
  broadcast_heads(left, right);
  const Pattern c = product_pattern(a.pattern(), b.pattern());
  return {c, product_op(a.pattern(), b.pattern().stored_crow(), b.pattern().stored_col(),
                        b.pattern().sym_shape(), c.stored_crow(), c.stored_col(), left, right,
                        kResult)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<product_op, product_kernel, product_composed, ProductFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA
      ", Tensor b_crow, Tensor b_col, SymInt[] b_shape, Tensor c_crow, Tensor c_col, "
      "Tensor first, Tensor second, int side) -> Tensor");
}

}  // namespace sparseloom
