#include "csrc/sparse/sampled_matmul.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/matmul.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/sampled_matmul_kernel.h"

namespace sparseloom {
namespace {

constexpr std::string_view kSampledMatmul = "sampled_matmul";

at::Tensor sampled_matmul_kernel(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k) {
  check_queries_and_keys(kSampledMatmul, pattern, q, k);
  at::Tensor out = empty_result(concat(pattern.sym_nnz(), heads_of(q, pattern)), q.options());
  if (!out.is_meta() && out.numel() > 0) {
    launch(out.device(), SampledMatmulArgs{.pattern = view_of(checked(kSampledMatmul, pattern)),
                                           .heads = product(heads_of(out)),
                                           .dim = q.size(-1),
                                           .dtype = dtype_of(q),
                                           .q = input_of(q.contiguous()),
                                           .k = input_of(k.contiguous()),
                                           .out = output_of(out)});
  }
  return out;
}

at::Tensor sampled_matmul_composed(const Pattern& pattern, const at::Tensor& q,
                                   const at::Tensor& k) {
  check_queries_and_keys(kSampledMatmul, pattern, q, k);
  const at::Tensor terms = gather_entries(pattern, to_math(q), Axis::Rows) *
                           gather_entries(pattern, to_math(k), Axis::Columns);
  return terms.sum(-1).to(q.dtype());
}

const PatternOp<decltype(sampled_matmul_kernel)> sampled_matmul_op("sparseloom::_sampled_matmul");

struct SampledMatmulFunction : torch::autograd::Function<SampledMatmulFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern, const at::Tensor& q,
                            const at::Tensor& k) {
    save_pattern(ctx, pattern);
    ctx->save_for_backward({q, k});
    return sampled_matmul_op.below_autograd(pattern, q, k);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Pattern pattern = saved_pattern(ctx);
    variable_list result(3);
    if (ctx->needs_input_grad(0)) {
      result[1] = matmul(pattern, grads[0], saved[1], /*transpose=*/false);
    }
    if (ctx->needs_input_grad(1)) {
      result[2] = matmul(pattern, grads[0], saved[0], /*transpose=*/true);
    }
    return result;
  }
};

}  // namespace

void check_queries_and_keys(std::string_view op, const Pattern& pattern, const at::Tensor& q,
                            const at::Tensor& k) {
  check_dense({op, "Q"}, q, pattern, Axis::Rows, /*trailing=*/1);
  check_floating({op, "Q"}, q);
  check_dense({op, "K"}, k, pattern, Axis::Columns, /*trailing=*/1);
  check_like({op, "K"}, k, "Q", q);
  const size_t first_head = pattern.sym_shape().size() - 1;
  check_sizes({op, "K"}, "the heads and dim of Q,", k.sym_sizes().slice(first_head),
              q.sym_sizes().slice(first_head));
}

at::Tensor entry_dots(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k) {
  return sampled_matmul_op(pattern, q, k);
}

CSR sampled_matmul(const Pattern& pattern, const at::Tensor& q, const at::Tensor& k) {
  at::Tensor queries = autocast_product(q);
  at::Tensor keys = autocast_product(k);
  broadcast_heads(queries, keys, std::ssize(pattern.sym_shape()) - 1, /*trailing=*/1);
  return {pattern, sampled_matmul_op(pattern, queries, keys)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<sampled_matmul_op, sampled_matmul_kernel, sampled_matmul_composed,
                           SampledMatmulFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor q, Tensor k) -> Tensor");
}

}  // namespace sparseloom
