// Add, maximum and minimum: one op that replays a union's plan on the values.
#include "csrc/sparse/merge.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/factor.h"
#include "csrc/sparse/union.h"

namespace sparseloom {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// The operands of the forward and backward ops, which the dispatcher passes one by one.
struct MergeOperands {
  const at::Tensor& plan;
  c10::SymInt nnz;
  const at::Tensor& a;
  const at::Tensor& b;
  MergeOp op;
  at::Tensor alpha;
  at::Tensor beta;
  std::string_view name;

  void check() const {
    TORCH_CHECK(op >= MergeOp::Add && op <= MergeOp::Minimum, name, ": op is unknown");
    TORCH_CHECK(plan.scalar_type() == at::kLong && plan.dim() == 2 && plan.is_contiguous() &&
                    plan.sym_size(1) == kPlanBlockWords,
                name, ": plan must be that of a union");
    check_values({name, "a_values"}, a, plan);
    check_values({name, "b_values"}, b, plan);
    check_like({name, "b_values"}, b, "a_values", a);
    check_sizes({name, "b_values"}, "the heads of a_values,", heads_of(b), heads_of(a));
    if (op == MergeOp::Add) {
      check_number("alpha", alpha);
      check_number("beta", beta);
    }
  }

  void check_number(std::string_view argument, const at::Tensor& factor) const {
    TORCH_CHECK(factor.defined() && factor.sym_numel() == 1, name, ": ", argument,
                " must have exactly one element");
    check_factor({name, argument}, factor, a);
  }

  at::Tensor factor(Side side) const {
    if (op != MergeOp::Add) {
      return {};
    }
    return side == Side::A ? factor_for({name, "alpha"}, alpha, a).reshape({})
                           : factor_for({name, "beta"}, beta, a).reshape({});
  }

  const at::Tensor& values(Side side) const { return side == Side::A ? a : b; }

  at::Tensor sources(Side side) const {
    return union_sources(plan, nnz, side, values(side).sym_size(0));
  }

  /// One side's values on the union, with zeros where it has no entry.
  at::Tensor spread(const at::Tensor& own, Side side) const {
    const at::Tensor zero = own.new_zeros_symint(concat({1}, heads_of(own)));
    return at::cat({own, zero}).index_select(0, sources(side));
  }

  /// The adjoint of `spread`.
  at::Tensor collect(const at::Tensor& united, Side side) const {
    const c10::SymInt count = values(side).sym_size(0);
    return sum_by(united, sources(side), count + 1).narrow_symint(0, 0, count);
  }
};

/// Keeps alive what `inputs` points to.
struct KernelInputs {
  KernelInputs(const MergeOperands& operands, bool reads_values)
      : a(reads_values ? operands.a.contiguous() : at::Tensor()),
        b(reads_values ? operands.b.contiguous() : at::Tensor()),
        alpha(operands.factor(Side::A)),
        beta(operands.factor(Side::B)),
        inputs{.op = operands.op,
               .plan = static_cast<const PlanBlock*>(input_of(operands.plan)),
               .nnz = operands.nnz.expect_int(),
               .a_nnz = operands.a.size(0),
               .b_nnz = operands.b.size(0),
               .heads = product(heads_of(operands.a)),
               .dtype = dtype_of(operands.a),
               .a = input_of(a),
               .b = input_of(b),
               .alpha = input_of(alpha),
               .beta = input_of(beta)} {
    TORCH_CHECK(inputs.nnz <= operands.plan.size(0) * PlanBlock::kEntries, operands.name,
                ": plan is too short for ", inputs.nnz, " entries");
  }

  at::Tensor a;
  at::Tensor b;
  at::Tensor alpha;
  at::Tensor beta;
  MergeInputs inputs;
};

MergeOperands checked_operands(const at::Tensor& plan, c10::SymInt nnz, const at::Tensor& a,
                               const at::Tensor& b, const OptionalTensor& alpha,
                               const OptionalTensor& beta, int64_t op, std::string_view name) {
  MergeOperands operands{plan,
                         std::move(nnz),
                         a,
                         b,
                         static_cast<MergeOp>(op),
                         alpha.value_or(at::Tensor()),
                         beta.value_or(at::Tensor()),
                         name};
  operands.check();
  return operands;
}

at::Tensor merge_kernel(const at::Tensor& plan, c10::SymInt nnz, const at::Tensor& a,
                        const at::Tensor& b, const OptionalTensor& alpha,
                        const OptionalTensor& beta, int64_t op, std::string_view name) {
  const MergeOperands operands =
      checked_operands(plan, std::move(nnz), a, b, alpha, beta, op, name);
  at::Tensor out = empty_result(concat(operands.nnz, heads_of(a)), a.options());
  if (!out.is_meta() && out.numel() > 0) {
    launch(out.device(), MergeArgs{KernelInputs(operands, true).inputs, output_of(out)});
  }
  return out;
}

at::Tensor merge_composed(const at::Tensor& plan, c10::SymInt nnz, const at::Tensor& a,
                          const at::Tensor& b, const OptionalTensor& alpha,
                          const OptionalTensor& beta, int64_t op, std::string_view name) {
  const MergeOperands operands =
      checked_operands(plan, std::move(nnz), a, b, alpha, beta, op, name);
  if (operands.op == MergeOp::Add) {
    return (operands.spread(to_math(a) * operands.factor(Side::A), Side::A) +
            operands.spread(to_math(b) * operands.factor(Side::B), Side::B))
        .to(a.dtype());
  }
  const at::Tensor left = operands.spread(a, Side::A);
  const at::Tensor right = operands.spread(b, Side::B);
  return operands.op == MergeOp::Maximum ? at::maximum(left, right) : at::minimum(left, right);
}

using MergeGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;  // a, b, [alpha, beta]

MergeGradients merge_backward_kernel(const at::Tensor& plan, const at::Tensor& grad,
                                     const at::Tensor& a, const at::Tensor& b,
                                     const OptionalTensor& alpha, const OptionalTensor& beta,
                                     int64_t op, bool for_factors) {
  constexpr std::string_view kName = "merge_backward";
  check_values({kName, "grad"}, grad, plan);
  const MergeOperands operands =
      checked_operands(plan, grad.sym_size(0), a, b, alpha, beta, op, kName);
  check_floating({kName, "grad"}, grad);
  check_like({kName, "grad"}, grad, "a_values", a);
  check_sizes({kName, "grad"}, "heads", heads_of(grad), heads_of(a));
  const at::Tensor grad_a = empty_result(a.sym_sizes(), a.options());
  const at::Tensor grad_b = empty_result(b.sym_sizes(), a.options());
  const at::Tensor grad_factors = to_math(grad.new_zeros({for_factors ? 2 : 0}));
  if (!grad.is_meta() && grad.numel() > 0) {
    const bool is_add = operands.op == MergeOp::Add;
    launch(grad.device(),
           MergeBackwardArgs{KernelInputs(operands, for_factors || !is_add).inputs,
                             input_of(grad.contiguous()), output_of(grad_a), output_of(grad_b),
                             for_factors && is_add ? output_of(grad_factors) : nullptr});
  }
  return {grad_a, grad_b, grad_factors};
}

MergeGradients merge_backward_composed(const MergeOperands& operands, const at::Tensor& grad,
                                       bool for_factors) {
  if (operands.op == MergeOp::Add) {
    const at::Tensor on_a = to_math(operands.collect(grad, Side::A));
    const at::Tensor on_b = to_math(operands.collect(grad, Side::B));
    return {(on_a * operands.factor(Side::A)).to(grad.dtype()),
            (on_b * operands.factor(Side::B)).to(grad.dtype()),
            for_factors ? at::stack({(on_a * operands.a).sum(), (on_b * operands.b).sum()})
                        : at::Tensor()};
  }
  const at::Tensor left = operands.spread(operands.a, Side::A);
  const at::Tensor right = operands.spread(operands.b, Side::B);
  const at::Tensor shared = at::where(left == right, grad / 2, grad);
  const bool is_maximum = operands.op == MergeOp::Maximum;
  return {
      operands.collect(shared.masked_fill(is_maximum ? left < right : left > right, 0), Side::A),
      operands.collect(shared.masked_fill(is_maximum ? left > right : left < right, 0), Side::B),
      {}};
}

const Op<decltype(merge_kernel)> merge_op("sparseloom::_merge");
const Op<decltype(merge_backward_kernel)> merge_backward_op("sparseloom::_merge_backward");

struct MergeFunction : torch::autograd::Function<MergeFunction> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& plan, c10::SymInt nnz,
                            const at::Tensor& a, const at::Tensor& b, const OptionalTensor& alpha,
                            const OptionalTensor& beta, int64_t op, std::string_view name) {
    at::Tensor out = merge_op.below_autograd(plan, std::move(nnz), a, b, alpha, beta, op, name);
    const bool is_add = static_cast<MergeOp>(op) == MergeOp::Add;
    const bool for_factors = is_add && (alpha->requires_grad() || beta->requires_grad());
    // A plain sum needs only the sizes of its inputs, so it does not keep their memory.
    const auto kept = [&](const at::Tensor& values) {
      return for_factors || !is_add ? values
                                    : values.new_zeros({}).expand_symint(values.sym_sizes());
    };
    ctx->save_for_backward(
        {plan, kept(a), kept(b), alpha.value_or(at::Tensor()), beta.value_or(at::Tensor())});
    ctx->saved_data["op"] = op;
    ctx->saved_data["for_factors"] = for_factors;
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor& grad = grads[0];
    const int64_t op = ctx->saved_data["op"].toInt();
    const bool for_factors = ctx->saved_data["for_factors"].toBool();
    const MergeOperands operands{
        saved[0], grad.sym_size(0), saved[1], saved[2], static_cast<MergeOp>(op),
        saved[3], saved[4],         "add"};
    const auto [grad_a, grad_b, grad_factors] =
        needs_composed_backward(grad)
            ? merge_backward_composed(operands, grad, for_factors)
            : merge_backward_op(operands.plan, grad, operands.a, operands.b,
                                if_defined(operands.alpha), if_defined(operands.beta), op,
                                for_factors);
    variable_list result{{}, {}, grad_a, grad_b, {}, {}, {}, {}};
    // A plain number lives on the host, so its gradient would wait for the device. Only tensors
    // count in `needs_input_grad`.
    if (for_factors && ctx->needs_input_grad(3)) {
      result[4] = like_factor(grad_factors[0], operands.alpha);
    }
    if (for_factors && ctx->needs_input_grad(4)) {
      result[5] = like_factor(grad_factors[1], operands.beta);
    }
    return result;
  }
};

}  // namespace

at::Tensor Merge::replay(const at::Tensor& plan, const c10::SymInt& nnz, at::Tensor a_values,
                         at::Tensor b_values) const {
  broadcast_heads(a_values, b_values);
  autocast_widest(a_values, b_values);
  return merge_op(plan, nnz, a_values, b_values, alpha, beta, static_cast<int64_t>(op), name);
}

CSR Merge::operator()(const CSR& first, const CSR& second) const {
  const CSR a = first.coalesce();
  const CSR b = second.coalesce();
  const Union united = union_of(name, a.pattern(), b.pattern());
  const Pattern& pattern = united.pattern ? *united.pattern : a.pattern();
  return {pattern, replay(united.plan, pattern.sym_nnz(), a.values(), b.values())};
}

// An index is never negative, and is equal where both sides have it.
at::Tensor merge_indices(const at::Tensor& plan, const c10::SymInt& nnz, const at::Tensor& a,
                         const at::Tensor& b) {
  return Merge{"union", MergeOp::Maximum}.replay(plan, nnz, a, b);
}

CSR add(const CSR& a, const CSR& b, const at::Tensor& alpha, const at::Tensor& beta) {
  return Merge{"add", MergeOp::Add, alpha, beta}(a, b);
}

CSR add(const CSR& a, const CSR& b, const at::Scalar& alpha, const at::Scalar& beta) {
  return add(a, b, factor_for({"add", "alpha"}, alpha, a.values()),
             factor_for({"add", "beta"}, beta, a.values()));
}

CSR maximum(const CSR& a, const CSR& b) { return Merge{"maximum", MergeOp::Maximum}(a, b); }

CSR minimum(const CSR& a, const CSR& b) { return Merge{"minimum", MergeOp::Minimum}(a, b); }

namespace {

std::tuple<at::Tensor, at::Tensor, at::Tensor> sparse_matrix_add(
    const at::Tensor& a_crow, const at::Tensor& a_col, const at::Tensor& a_values,
    const at::Tensor& b_crow, const at::Tensor& b_col, const at::Tensor& b_values,
    c10::SymIntArrayRef shape, const at::Tensor& alpha, const at::Tensor& beta) {
  constexpr std::string_view kName = "sparse_matrix_add";
  const auto matrix = [&](const std::string& prefix, const at::Tensor& crow, const at::Tensor& col,
                          const at::Tensor& values) {
    check_crow_and_col(kName, prefix, crow, col, shape);
    const Pattern pattern = Pattern::from_stored(crow, col, shape);
    check_values({kName, prefix + "values"}, values, pattern);
    return CSR(pattern, values);
  };
  const CSR a = matrix("a_", a_crow, a_col, a_values);
  const CSR b = matrix("b_", b_crow, b_col, b_values);
  check_like({kName, "b_crow"}, b_crow, "a_crow", a_crow);
  const CSR sum = Merge{kName, MergeOp::Add, alpha, beta}(a, b);
  if (sum.pattern().stored_crow().is_same(a_crow)) {
    return {sum.crow(), sum.col(), sum.values()};
  }
  return {sum.pattern().stored_crow(), sum.pattern().stored_col(), sum.values()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<merge_op, merge_kernel, merge_composed, MergeFunction>(
      library,
      "(Tensor plan, SymInt nnz, Tensor a_values, Tensor b_values, Tensor? alpha, Tensor? beta, "
      "int op, str name) -> Tensor");
  define_op<merge_backward_op, merge_backward_kernel>(
      library,
      "(Tensor plan, Tensor grad, Tensor a_values, Tensor b_values, Tensor? alpha, Tensor? beta, "
      "int op, bool for_factors) -> (Tensor, Tensor, Tensor)");
  define_composite_op(
      library, "sparse_matrix_add",
      "(Tensor a_crow, Tensor a_col, Tensor a_values, Tensor b_crow, Tensor b_col, "
      "Tensor b_values, SymInt[] shape, Tensor alpha, Tensor beta) -> (Tensor, Tensor, Tensor)",
      sparse_matrix_add);
}

}  // namespace sparseloom
