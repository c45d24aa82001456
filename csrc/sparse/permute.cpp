#include "csrc/sparse/permute.h"

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/permute_kernel.h"

namespace sparseloom {
namespace {

at::Tensor reorder_composed(const at::Tensor& values, const at::Tensor& order, bool is_inverse) {
  return is_inverse ? values.index_copy(0, order, values) : values.index_select(0, order);
}

bool is_host_memory(const at::Tensor& tensor) { return tensor.is_cpu() && is_readable(tensor); }

at::Tensor reorder_kernel(const at::Tensor& values, const at::Tensor& order, bool is_inverse) {
  if (!is_host_memory(values) || !is_host_memory(order) || values.numel() == 0) {
    return reorder_composed(values, order, is_inverse);
  }
  at::DimVector sizes(values.sizes());
  sizes[0] = order.numel();
  at::Tensor out = empty_output(sizes, values.options());
  launch_on_cpu(PermuteArgs{.order = order.contiguous().const_data_ptr<int64_t>(),
                            .count = order.numel(),
                            .entry_bytes = out.stride(0) * out.element_size(),
                            .is_inverse = is_inverse,
                            .values = input_of(values.contiguous()),
                            .out = output_of(out)});
  return out;
}

at::Tensor reorder(const at::Tensor& values, const at::Tensor& order, bool is_inverse);

struct ReorderFunction : torch::autograd::Function<ReorderFunction> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& values, const at::Tensor& order,
                            bool is_inverse) {
    ctx->save_for_backward({order});
    ctx->saved_data["is_inverse"] = is_inverse;
    return reorder_kernel(values, order, is_inverse);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const bool was_inverse = ctx->saved_data["is_inverse"].toBool();
    return {reorder(grads[0], ctx->get_saved_variables()[0], !was_inverse), {}, {}};
  }
};

at::Tensor reorder(const at::Tensor& values, const at::Tensor& order, bool is_inverse) {
  if (needs_composed(values) ||
      (is_plain(values) && is_plain(order) && values.size(0) != order.numel())) {
    return reorder_composed(values, order, is_inverse);
  }
  return needs_gradient(values) ? ReorderFunction::apply(values, order, is_inverse)
                                : reorder_kernel(values, order, is_inverse);
}

}  // namespace

at::Tensor permute(const at::Tensor& values, const at::Tensor& order) {
  return reorder(values, order, /*is_inverse=*/false);
}

at::Tensor gather_rows(const at::Tensor& values, const at::Tensor& rows) {
  return reorder_kernel(values, rows, /*is_inverse=*/false);
}

at::Tensor unpermute(const at::Tensor& values, const at::Tensor& order) {
  return reorder(values, order, /*is_inverse=*/true);
}

}  // namespace sparseloom
