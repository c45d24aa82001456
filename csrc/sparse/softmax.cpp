#include "csrc/sparse/softmax.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/softmax_kernel.h"

namespace sparseloom {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

constexpr std::string_view name_of(bool log) {
  return log ? "sparse_matrix_log_softmax" : "sparse_matrix_softmax";
}

void check_softmax(const at::Tensor& crow, const at::Tensor& values, bool log) {
  check_index_vector({name_of(log), "crow"}, crow);
  check_values({name_of(log), "values"}, values, crow);
  check_floating({name_of(log), "values"}, values);
}

template <bool log>
at::Tensor softmax_kernel(const at::Tensor& crow, const at::Tensor& values) {
  check_softmax(crow, values, log);
  at::Tensor out = empty_result(values.sym_sizes(), values.options());
  if (out.is_meta()) {
    return out;
  }
  const at::Tensor offsets = checked_crow({name_of(log), "crow"}, crow, values.size(0));
  if (out.numel() > 0) {
    launch(out.device(), SoftmaxArgs{.crow = indices_of(offsets),
                                     .rows = offsets.numel() - 1,
                                     .nnz = values.size(0),
                                     .heads = product(heads_of(values)),
                                     .dtype = dtype_of(values),
                                     .log = log,
                                     .values = input_of(values.contiguous()),
                                     .out = output_of(out)});
  }
  return out;
}

at::Tensor softmax_backward_kernel(const at::Tensor& crow, const at::Tensor& out,
                                   const at::Tensor& grad, bool log) {
  check_softmax(crow, out, log);
  check_like({name_of(log), "grad"}, grad, "values", out);
  check_sizes({name_of(log), "grad"}, "shape", grad.sym_sizes(), out.sym_sizes());
  at::Tensor grad_values = empty_result(out.sym_sizes(), out.options());
  if (!out.is_meta() && out.numel() > 0) {
    const at::Tensor offsets = checked_crow({name_of(log), "crow"}, crow, out.size(0));
    launch(out.device(), SoftmaxBackwardArgs{.crow = indices_of(offsets),
                                             .rows = offsets.numel() - 1,
                                             .nnz = out.size(0),
                                             .heads = product(heads_of(out)),
                                             .dtype = dtype_of(out),
                                             .log = log,
                                             .out = input_of(out.contiguous()),
                                             .grad_out = input_of(grad.contiguous()),
                                             .grad_values = output_of(grad_values)});
  }
  return grad_values;
}

/// Reductions whose result each entry of the row receives.
class RowReductions {
 public:
  RowReductions(const at::Tensor& crow, const at::Tensor& values, bool log)
      : rows_(entry_rows({name_of(log), "crow"}, crow, values.sym_size(0))),
        count_(crow.sym_size(0) - 1) {}

  at::Tensor sum(const at::Tensor& x) const {
    return sum_by(x, rows_, count_).index_select(0, rows_);
  }

  /// Not differentiable.
  at::Tensor max(const at::Tensor& x) const {
    const at::Tensor index = over_heads(rows_, x.dim()).expand_symint(x.sym_sizes());
    return x.new_full_symint(concat(count_, heads_of(x)), kMinusInfinity)
        .scatter_reduce(0, index, x.detach(), "amax")
        .index_select(0, rows_);
  }

 private:
  at::Tensor rows_;
  c10::SymInt count_;
};

template <bool log>
at::Tensor softmax_composed(const at::Tensor& crow, const at::Tensor& values) {
  check_softmax(crow, values, log);
  const RowReductions row(crow, values, log);
  const at::Tensor x = to_math(values);
  const at::Tensor max = row.max(x);
  const at::Tensor all_masked = max == kMinusInfinity;
  const at::Tensor shifted = x - max.masked_fill(all_masked, 0);
  const at::Tensor powers = shifted.exp();
  const at::Tensor total = row.sum(powers).masked_fill(all_masked, 1);
  return (log ? (shifted - total.log()).masked_fill(all_masked, kMinusInfinity) : powers / total)
      .to(values.dtype());
}

at::Tensor softmax_backward_composed(const at::Tensor& crow, const at::Tensor& out,
                                     const at::Tensor& grad, bool log) {
  const RowReductions row(crow, out, log);
  const at::Tensor y = to_math(out);
  const at::Tensor g = to_math(grad);
  return (log ? (g - y.exp() * row.sum(g)).masked_fill(row.max(y) == kMinusInfinity, 0)
              : y * (g - row.sum(g * y)))
      .to(out.dtype());
}

template <bool log>
const Op<at::Tensor(const at::Tensor&, const at::Tensor&)> softmax_op(
    log ? "sparseloom::sparse_matrix_log_softmax" : "sparseloom::sparse_matrix_softmax");
const Op<decltype(softmax_backward_kernel)> softmax_backward_op("sparseloom::_softmax_backward");

template <bool log>
struct SoftmaxFunction : torch::autograd::Function<SoftmaxFunction<log>> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& crow,
                            const at::Tensor& values) {
    at::Tensor out = softmax_op<log>.below_autograd(crow, values);
    ctx->save_for_backward({crow, out});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    return {{},
            needs_composed_backward(grads[0])
                ? softmax_backward_composed(saved[0], saved[1], grads[0], log)
                : softmax_backward_op(saved[0], saved[1], grads[0], log)};
  }
};

CSR softmax_along(const CSR& a, int64_t dim, bool log) {
  const std::string_view name = log ? "log_softmax" : "softmax";
  const int64_t rank = std::ssize(a.pattern().sym_shape());
  const int64_t from_last = rank - wrap_dim(name, dim, rank);
  TORCH_CHECK_INDEX(from_last <= 2, name, ": dim must be one of the last two, but is ", dim,
                    ", the batch; a torch.sparse_coo tensor takes any dim");
  if (from_last == 1) {
    return a.with_values(row_softmax(a.pattern().stored_crow(), a.values(), log));
  }
  const auto [columns, order] = transposed(a.pattern());
  return a.with_values(
      unpermute(row_softmax(columns.stored_crow(), permute(a.values(), order), log), order));
}

template <bool log>
void define_softmax(torch::Library& library) {
  define_differentiable_op<softmax_op<log>, softmax_kernel<log>, softmax_composed<log>,
                           SoftmaxFunction<log>>(library, "(Tensor crow, Tensor values) -> Tensor");
}

}  // namespace

at::Tensor row_softmax(const at::Tensor& crow, const at::Tensor& values, bool log) {
  return log ? softmax_op<true>(crow, values) : softmax_op<false>(crow, values);
}

CSR softmax(const CSR& a, int64_t dim) { return softmax_along(a, dim, /*log=*/false); }

CSR log_softmax(const CSR& a, int64_t dim) { return softmax_along(a, dim, /*log=*/true); }

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_softmax<false>(library);
  define_softmax<true>(library);
  define_op<softmax_backward_op, softmax_backward_kernel>(
      library, "(Tensor crow, Tensor out, Tensor grad, bool log) -> Tensor");
}

}  // namespace sparseloom
