#include <ATen/OpMathType.h>
#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/attention_kernel.h"
#include "csrc/sparse/matmul.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/sampled_matmul.h"
#include "csrc/sparse/softmax.h"

namespace sparseloom {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

constexpr std::string_view kAttention = "attention";

/// The operands of the forward and backward ops; see AttentionInputs.
struct AttentionOperands {
  Pattern pattern;
  at::Tensor q;
  at::Tensor k;
  at::Tensor v;
  OptionalTensor bias;
  OptionalTensor keep;
  double scale;
  double keep_scale;

  c10::SymIntArrayRef heads() const { return heads_of(q, pattern); }
  Shape entry_sizes() const { return concat(pattern.sym_nnz(), heads()); }
  Shape out_sizes() const { return concat(q.sym_sizes().slice(0, q.dim() - 1), v.sym_size(-1)); }
  Shape normalizer_sizes() const {
    return concat(concat(dense_rows(pattern, Axis::Rows), {2}), heads());
  }
  at::TensorOptions math_options() const {
    return q.options().dtype(at::toOpMathType(q.scalar_type()));
  }

  void check() const {
    check_queries_and_keys(kAttention, pattern, q, k);
    check_dense({kAttention, "V"}, v, pattern, Axis::Columns, /*trailing=*/1);
    check_like({kAttention, "V"}, v, "Q", q);
    check_sizes({kAttention, "V"}, "the heads of Q,", heads_of(v, pattern), heads());
    if (bias) {
      check_values({kAttention, "bias"}, *bias, pattern);
      check_like({kAttention, "bias"}, *bias, "Q", q);
      check_sizes({kAttention, "bias"}, "shape", bias->sym_sizes(), entry_sizes());
    }
    if (keep) {
      TORCH_CHECK(keep->scalar_type() == at::kBool, kAttention, ": keep must be a boolean tensor");
      check_same_device({kAttention, "keep"}, *keep, q);
      check_sizes({kAttention, "keep"}, "shape", keep->sym_sizes(), entry_sizes());
    }
  }

  /// With checked indices and contiguous tensors.
  AttentionOperands for_kernel() const {
    return {checked(kAttention, pattern),
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            bias ? OptionalTensor(bias->contiguous()) : bias,
            keep ? OptionalTensor(keep->contiguous()) : keep,
            scale,
            keep_scale};
  }

  AttentionInputs pointers() const {
    return {.pattern = view_of(pattern),
            .heads = product(heads()),
            .key_dim = q.size(-1),
            .value_dim = v.size(-1),
            .dtype = dtype_of(q),
            .scale = scale,
            .keep_scale = keep ? keep_scale : 1,
            .q = input_of(q),
            .k = input_of(k),
            .v = input_of(v),
            .bias = bias ? input_of(*bias) : nullptr,
            .keep = keep ? keep->const_data_ptr<bool>() : nullptr};
  }

  at::Tensor composed() const {
    at::Tensor scores = entry_dots(pattern, to_math(q), to_math(k)) * scale;
    if (bias) {
      scores = scores + *bias;
    }
    at::Tensor weights = row_softmax(pattern.stored_crow(), scores, /*log=*/false);
    if (keep) {
      weights = (weights * keep_scale).masked_fill(keep->logical_not(), 0);
    }
    return matmul(pattern, weights, to_math(v), /*transpose=*/false).to(q.dtype());
  }
};

/// The result, and the normalizers that the backward kernel needs.
variable_list attention_kernel(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k,
                               const at::Tensor& v, const OptionalTensor& bias,
                               const OptionalTensor& keep, double scale, double keep_scale) {
  const AttentionOperands operands{pattern, q, k, v, bias, keep, scale, keep_scale};
  operands.check();
  const at::Tensor out = empty_result(operands.out_sizes(), q.options());
  const at::Tensor normalizers = empty_result(operands.normalizer_sizes(), operands.math_options());
  if (!out.is_meta() && normalizers.numel() > 0) {
    launch(out.device(),
           AttentionArgs{operands.for_kernel().pointers(), output_of(out), output_of(normalizers)});
  }
  return {out, normalizers};
}

variable_list attention_composed(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k,
                                 const at::Tensor& v, const OptionalTensor& bias,
                                 const OptionalTensor& keep, double scale, double keep_scale) {
  const AttentionOperands operands{pattern, q, k, v, bias, keep, scale, keep_scale};
  operands.check();
  // The backward kernel never follows this form, so nothing reads its normalizers.
  return {operands.composed(),
          at::zeros_symint(operands.normalizer_sizes(), operands.math_options())};
}

using AttentionGradients =
    std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;  // q, k, v, bias

/// A GPU must add the scores up as it did in forward, but picks its kernel by the addresses.
at::Tensor aligned(const at::Tensor& grad) {
  const bool is_offset = grad.is_cuda() && grad.storage_offset() * grad.element_size() % 16 != 0;
  return is_offset ? grad.clone(at::MemoryFormat::Contiguous) : grad.contiguous();
}

AttentionGradients attention_backward_kernel(const Pattern& pattern, const at::Tensor& q,
                                             const at::Tensor& k, const at::Tensor& v,
                                             const OptionalTensor& bias, const OptionalTensor& keep,
                                             double scale, double keep_scale, const at::Tensor& out,
                                             const at::Tensor& normalizers,
                                             const at::Tensor& grad) {
  const AttentionOperands operands{pattern, q, k, v, bias, keep, scale, keep_scale};
  operands.check();
  for (const at::Tensor& like_out : {out, grad}) {
    check_like({kAttention, "grad"}, like_out, "Q", q);
    check_sizes({kAttention, "grad"}, "shape", like_out.sym_sizes(), operands.out_sizes());
  }
  check_like({kAttention, "normalizers"}, normalizers, "the math",
             at::empty(0, operands.math_options()));
  check_sizes({kAttention, "normalizers"}, "shape", normalizers.sym_sizes(),
              operands.normalizer_sizes());

  const at::Tensor grad_q = empty_result(q.sym_sizes(), q.options());
  const at::Tensor grad_k = empty_result(k.sym_sizes(), q.options());
  const at::Tensor grad_v = empty_result(v.sym_sizes(), q.options());
  const at::Tensor grad_bias = empty_result(bias ? operands.entry_sizes() : Shape{0}, q.options());
  if (q.is_meta() || normalizers.numel() == 0) {
    return {grad_q, grad_k.zero_(), grad_v.zero_(), grad_bias};
  }
  const AttentionOperands ready = operands.for_kernel();
  const Transposed columns = transposed_for_kernel(ready.pattern);
  launch(q.device(), AttentionBackwardArgs{.inputs = ready.pointers(),
                                           .transposed = view_of(columns.pattern),
                                           .order = indices_of(columns.order),
                                           .out = input_of(out.contiguous()),
                                           .normalizers = input_of(normalizers.contiguous()),
                                           .grad_out = input_of(aligned(grad)),
                                           .grad_q = output_of(grad_q),
                                           .grad_k = output_of(grad_k),
                                           .grad_v = output_of(grad_v),
                                           .grad_bias = bias ? output_of(grad_bias) : nullptr});
  return {grad_q, grad_k, grad_v, grad_bias};
}

AttentionGradients attention_backward_composed(AttentionOperands operands, const at::Tensor& grad) {
  const variable_list found =
      differentiate({operands.q, operands.k, operands.v, operands.bias.value_or(at::Tensor())},
                    grad, [&](const variable_list& inputs) {
                      std::tie(operands.q, operands.k, operands.v, operands.bias) =
                          std::tuple(inputs[0], inputs[1], inputs[2], if_defined(inputs[3]));
                      return operands.composed();
                    });
  return {found[0], found[1], found[2], found[3]};
}

const PatternOp<decltype(attention_kernel)> attention_op("sparseloom::_attention");
const PatternOp<decltype(attention_backward_kernel)> attention_backward_op(
    "sparseloom::_attention_backward");

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static variable_list forward(AutogradContext* ctx, const Pattern& pattern, const at::Tensor& q,
                               const at::Tensor& k, const at::Tensor& v, const OptionalTensor& bias,
                               const OptionalTensor& keep, double scale, double keep_scale) {
    variable_list results =
        attention_op.below_autograd(pattern, q, k, v, bias, keep, scale, keep_scale);
    save_pattern(ctx, pattern);
    ctx->saved_data["scale"] = scale;
    ctx->saved_data["keep_scale"] = keep_scale;
    ctx->save_for_backward({q, k, v, bias.value_or(at::Tensor()), keep.value_or(at::Tensor()),
                            results[0], results[1]});
    ctx->mark_non_differentiable({results[1]});
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const AttentionOperands operands{saved_pattern(ctx),
                                     saved[0],
                                     saved[1],
                                     saved[2],
                                     if_defined(saved[3]),
                                     if_defined(saved[4]),
                                     ctx->saved_data["scale"].toDouble(),
                                     ctx->saved_data["keep_scale"].toDouble()};
    const auto& [pattern, q, k, v, bias, keep, scale, keep_scale] = operands;
    const auto [grad_q, grad_k, grad_v, grad_bias] =
        needs_composed_backward(grads[0])
            ? attention_backward_composed(operands, grads[0])
            : attention_backward_op(pattern, q, k, v, bias, keep, scale, keep_scale, saved[5],
                                    saved[6], grads[0]);
    return {{}, grad_q, grad_k, grad_v, bias ? grad_bias : at::Tensor(), {}, {}, {}};
  }
};

}  // namespace

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const Pattern& pattern, std::optional<double> scale,
                     const OptionalTensor& bias, double dropout_p) {
  TORCH_CHECK(dropout_p >= 0 && dropout_p <= 1, kAttention,
              ": dropout_p must be in [0, 1], but is ", dropout_p);
  at::Tensor queries = autocast_product(q);
  at::Tensor keys = autocast_product(k);
  at::Tensor values = autocast_product(v);
  const int64_t first_head = std::ssize(pattern.sym_shape()) - 1;
  broadcast_heads(keys, values, first_head, /*trailing=*/1);
  broadcast_heads(queries, keys, first_head, /*trailing=*/1);
  broadcast_heads(queries, values, first_head, /*trailing=*/1);
  check_queries_and_keys(kAttention, pattern, queries, keys);

  const c10::SymIntArrayRef heads = heads_of(queries, pattern);
  OptionalTensor entry_bias;
  if (bias) {
    entry_bias = autocast_product(bias->dim() == 1 ? with_heads(*bias, 1, heads) : *bias);
  }
  OptionalTensor keep;
  if (dropout_p > 0) {
    keep = at::rand_symint(concat(pattern.sym_nnz(), heads), q.options().dtype(at::kFloat)) >=
           dropout_p;
  }
  if (!scale) {
    scale = 1 / std::sqrt(std::max<int64_t>(q.sym_size(-1).guard_int(__FILE__, __LINE__), 1));
  }
  const double keep_scale = dropout_p < 1 ? 1 / (1 - dropout_p) : 0;
  return attention_op(pattern, queries, keys, values, entry_bias, keep, *scale, keep_scale)[0];
}

#define SPARSELOOM_ATTENTION_SCHEMA \
  SPARSELOOM_PATTERN_SCHEMA         \
  ", Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep, float scale, float keep_scale"

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<attention_op, attention_kernel, attention_composed, AttentionFunction>(
      library, SPARSELOOM_ATTENTION_SCHEMA ") -> Tensor[]");
  define_op<attention_backward_op, attention_backward_kernel>(
      library, SPARSELOOM_ATTENTION_SCHEMA
      ", Tensor out, Tensor normalizers, Tensor grad) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
