#include "training/layers/fused_linear.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <sparseloom/core/launch.h>
#include <sparseloom/dense/fused_linear_kernel.h>
#include <torch/csrc/autograd/custom_function.h>

namespace sparseloom::training {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Up to this size, the packing that a BLAS does outweighs its better blocking.
constexpr int64_t kMostNarrowWeights = 1 << 15;
/// Up to this size, the matrix streams from the caches as fast as it is used.
constexpr int64_t kMostWeights = 1 << 20;
/// For each thread. Fewer do not pay for packing a wide matrix and adding up its gradients.
constexpr int64_t kFewestRowsIfWide = 256;

/// MKL keeps its best kernels for Intel's processors.
bool has_slow_blas() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/// Several parts for a thread even out the load, but each has sums to write and add up.
int64_t parts_for(LinearShape shape) {
  const int64_t threads = at::get_num_threads();
  const int64_t affordable =
      std::min(shape.rows / 256, kMostWeights / std::max<int64_t>(shape.inputs * shape.outputs, 1));
  const int64_t most = threads == 1 ? 1 : std::clamp(affordable, threads, 4 * threads);
  return std::clamp<int64_t>(shape.rows / 64, 1, most);
}

LinearShape shape_of(const at::Tensor& x, const at::Tensor& weight) {
  return {x.size(0), weight.size(1), weight.size(0)};
}

const float* floats_of(const at::Tensor& tensor) {
  return static_cast<const float*>(input_of(tensor));
}

struct FusedLinearFunction : torch::autograd::Function<FusedLinearFunction> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, bool rectifies) {
    at::Tensor out = empty_output({x.size(0), weight.size(0)}, x.options());
    launch_on_cpu(FusedLinearArgs{shape_of(x, weight), floats_of(x), floats_of(weight),
                                  floats_of(bias), rectifies, out.mutable_data_ptr<float>()});
    ctx->save_for_backward({x, weight, rectifies ? out : at::Tensor()});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const LinearShape shape = shape_of(x, weight);
    const int64_t parts = parts_for(shape);
    const at::Tensor grad_x =
        ctx->needs_input_grad(0) ? empty_output(x.sizes(), x.options()) : at::Tensor();
    const at::Tensor grad_weights =
        empty_output({parts * shape.outputs, shape.inputs}, x.options());
    const at::Tensor grad_biases = at::empty({parts, shape.outputs}, x.options());
    launch_on_cpu(FusedLinearBackwardArgs{
        shape, floats_of(x), floats_of(weight), floats_of(saved[2]),
        floats_of(grads[0].contiguous()), static_cast<float*>(output_of(grad_x)), parts,
        grad_weights.mutable_data_ptr<float>(), grad_biases.mutable_data_ptr<float>()});
    const at::Tensor grad_weight =
        parts == 1 ? grad_weights : grad_weights.unflatten(0, {parts, shape.outputs}).sum(0);
    return {grad_x, grad_weight, grad_biases.sum(0), {}};
  }
};

}  // namespace

bool suits_fused_linear(const at::Tensor& x, const at::Tensor& weight) {
  if (!x.is_cpu() || cpu_isa() == Isa::DEFAULT || x.scalar_type() != at::kFloat ||
      x.size(-1) != weight.size(1) || at::autocast::is_autocast_enabled(at::kCPU)) {
    return false;
  }
  return weight.numel() <= kMostNarrowWeights ||
         (weight.numel() <= kMostWeights && has_slow_blas() &&
          x.numel() / x.size(-1) >= kFewestRowsIfWide * at::get_num_threads());
}

at::Tensor fused_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                        bool rectifies) {
  const at::Tensor out = FusedLinearFunction::apply(
      x.reshape({-1, weight.size(1)}).contiguous(), weight.contiguous(),
      bias.defined() ? bias.contiguous() : at::zeros({weight.size(0)}, x.options()), rectifies);
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = weight.size(0);
  return out.view(sizes);
}

}  // namespace sparseloom::training
