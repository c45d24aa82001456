#include "training/layers/narrow_linear.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <sparseloom/core/launch.h>
#include <sparseloom/dense/narrow_linear_kernel.h>
#include <torch/csrc/autograd/custom_function.h>

namespace sparseloom::training {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kMostWeights = 32768;

/// Each part has sums to clear and add up, so a thread gets several only if they are long.
int64_t parts_for(int64_t rows) {
  const int64_t threads = at::get_num_threads();
  return std::clamp<int64_t>(rows / 64, 1, std::clamp(rows / 256, threads, 4 * threads));
}

LinearShape shape_of(const at::Tensor& x, const at::Tensor& weight) {
  return {x.size(0), weight.size(1), weight.size(0)};
}

const float* floats_of(const at::Tensor& tensor) {
  return static_cast<const float*>(input_of(tensor));
}

struct NarrowLinearFunction : torch::autograd::Function<NarrowLinearFunction> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, bool rectifies) {
    at::Tensor out = empty_output({x.size(0), weight.size(0)}, x.options());
    launch_on_cpu(NarrowLinearArgs{shape_of(x, weight), floats_of(x), floats_of(weight),
                                   floats_of(bias), rectifies, out.mutable_data_ptr<float>()});
    ctx->save_for_backward({x, weight, rectifies ? out : at::Tensor()});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const LinearShape shape = shape_of(x, weight);
    const int64_t parts = parts_for(shape.rows);
    const at::Tensor grad_x =
        ctx->needs_input_grad(0) ? empty_output(x.sizes(), x.options()) : at::Tensor();
    const at::Tensor grad_weights = empty_output({parts, shape.outputs, shape.inputs}, x.options());
    const at::Tensor grad_biases = at::empty({parts, shape.outputs}, x.options());
    launch_on_cpu(NarrowLinearBackwardArgs{
        shape, floats_of(x), floats_of(weight), floats_of(saved[2]),
        floats_of(grads[0].contiguous()), static_cast<float*>(output_of(grad_x)), parts,
        grad_weights.mutable_data_ptr<float>(), grad_biases.mutable_data_ptr<float>()});
    return {grad_x, grad_weights.sum(0), grad_biases.sum(0), {}};
  }
};

}  // namespace

bool is_narrow_linear(const at::Tensor& x, const at::Tensor& weight) {
  return x.is_cpu() && cpu_isa() != Isa::DEFAULT && x.scalar_type() == at::kFloat &&
         weight.numel() <= kMostWeights && x.size(-1) == weight.size(1) &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

at::Tensor narrow_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                         bool rectifies) {
  const at::Tensor out = NarrowLinearFunction::apply(
      x.reshape({-1, weight.size(1)}).contiguous(), weight.contiguous(),
      bias.defined() ? bias.contiguous() : at::zeros({weight.size(0)}, x.options()), rectifies);
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = weight.size(0);
  return out.view(sizes);
}

}  // namespace sparseloom::training
