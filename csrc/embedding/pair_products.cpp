#include <ATen/Functions.h>
#include <sparseloom/core/launch.h>
#include <sparseloom/core/op.h>
#include <sparseloom/embedding/pair_products.h>
#include <sparseloom/embedding/pair_products_kernel.h>

namespace sparseloom {
namespace {

void check_pair_inputs(at::TensorList inputs) {
  TORCH_CHECK(!inputs.empty(), "pair_products: inputs must not be empty");
  const at::Tensor& first = inputs[0];
  TORCH_CHECK(first.scalar_type() == at::kFloat || first.scalar_type() == at::kDouble,
              "pair_products: inputs must be float32 or float64, but are ", first.dtype());
  for (size_t i = 0; const at::Tensor& input : inputs) {
    TORCH_CHECK(input.dim() >= 2 && c10::multiply_integers(input.sizes().slice(1)) > 0 &&
                    input.size(0) == first.size(0) && input.size(-1) == first.size(-1) &&
                    input.layout() == at::kStrided && input.dtype() == first.dtype() &&
                    input.device() == first.device(),
                "pair_products: inputs must be [examples, ..., width] with no empty row, alike but "
                "for their middle sizes, but input ",
                i, " is ", input.toString(), input.sizes(), " after ", first.toString(),
                first.sizes());
    ++i;
  }
}

/// The tensors are contiguous. `gradients` may be empty.
std::vector<Field> fields_of(at::TensorList inputs, at::TensorList gradients = {}) {
  std::vector<Field> fields;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t stride = c10::multiply_integers(inputs[i].sizes().slice(1));
    for (int64_t start = 0; start < stride; start += inputs[i].size(-1)) {
      const int64_t offset = start * inputs[i].element_size();
      fields.push_back(
          {static_cast<const char*>(input_of(inputs[i])) + offset,
           gradients.empty() ? nullptr : static_cast<char*>(output_of(gradients[i])) + offset,
           stride});
    }
  }
  return fields;
}

struct PairProductsFunction : torch::autograd::Function<PairProductsFunction> {
  static at::Tensor forward(AutogradContext* ctx, at::TensorList inputs, bool keep_first) {
    ctx->save_for_backward(inputs.vec());
    const std::vector<Field> fields = fields_of(inputs);
    const at::Tensor& first = inputs[0];
    const int64_t kept = keep_first ? fields[0].stride : 0;
    ctx->saved_data["kept"] = kept;
    at::Tensor out =
        empty_output({first.size(0), kept + pairs_among(std::ssize(fields))}, first.options());
    launch(out.device(), PairProductsArgs{fields, out.size(0), first.size(-1), dtype_of(out),
                                          output_of(out.slice(1, kept)), out.size(1)});
    if (keep_first) {
      out.slice(1, 0, kept).copy_(first.flatten(1));
    }
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    TORCH_CHECK(!needs_composed_backward(grads[0]), "pair_products has no second derivative");
    const variable_list inputs = ctx->get_saved_variables();
    const at::Tensor grad = grads[0].stride(1) == 1 ? grads[0] : grads[0].contiguous();
    variable_list gradients;
    for (const at::Tensor& input : inputs) {
      gradients.push_back(empty_output(input.sizes(), input.options()));
    }
    const std::vector<Field> fields = fields_of(inputs, gradients);
    const int64_t kept = ctx->saved_data["kept"].toInt();
    launch(grad.device(),
           PairProductsBackwardArgs{fields, grad.size(0), inputs[0].size(-1), dtype_of(grad),
                                    input_of(grad.slice(1, kept)), grad.stride(0)});
    if (kept > 0) {
      gradients[0].flatten(1).add_(grad.slice(1, 0, kept));
    }
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

at::Tensor pair_products(at::TensorList inputs, bool keep_first) {
  check_pair_inputs(inputs);
  variable_list contiguous;
  for (const at::Tensor& input : inputs) {
    contiguous.push_back(input.contiguous());
  }
  return PairProductsFunction::apply(at::TensorList(contiguous), keep_first);
}

}  // namespace sparseloom
