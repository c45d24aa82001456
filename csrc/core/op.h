// How ops meet the dispatcher and autograd.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/CallOnce.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace sparseloom {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Calls a registered op through the dispatcher, so that tracing and transforms see the call.
template <typename Signature>
class Op;

template <typename Result, typename... Args>
class Op<Result(Args...)> {
 public:
  /// `name` is qualified, as in "sparseloom::sparse_matrix_mul".
  explicit constexpr Op(const char* name) : name_(name) {}

  const char* name() const { return name_; }

  Result operator()(Args... args) const {
    c10::call_once(found_, [this] {
      handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(name_, "").typed<Result(Args...)>();
    });
    return handle_->call(args...);
  }

  /// `function` in the form that the dispatcher calls.
  template <auto function>
  static constexpr auto kEntry = function;

  /// The call that an autograd Function's forward makes.
  Result below_autograd(Args... args) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)(args...);
  }

 private:
  const char* name_;
  mutable c10::once_flag found_;
  mutable std::optional<c10::TypedOperatorHandle<Result(Args...)>> handle_;
};

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline bool inside_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

namespace detail {

/// Whether `argument` is a tensor that satisfies the predicate.
template <typename Argument, typename Predicate>
bool is_tensor_that(const Argument& argument, const Predicate& predicate) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return argument.defined() && predicate(argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument.has_value() && is_tensor_that(*argument, predicate);
  } else {
    return false;
  }
}

}  // namespace detail

/// Whether `tensor` holds real data that no tracer or transform is watching.
inline bool is_plain(const at::Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !tensor.is_meta() && !inside_torch_func();
}

/// Whether a kernel may read its memory without the dispatcher, which resolves lazy tensors.
inline bool is_readable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_neg() && !tensor._is_zerotensor();
}

/// A C++ autograd Function supports neither forward mode nor torch.func. Under those, an op runs
/// its composed twin: the same computation in plain torch ops.
template <typename... Args>
bool needs_composed(const Args&... args) {
  const auto has_tangent = [](const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); };
  return inside_torch_func() || (detail::is_tensor_that(args, has_tangent) || ...);
}

/// Whether autograd would record an op on these arguments.
template <typename... Args>
bool needs_gradient(const Args&... args) {
  const auto requires_grad = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
  return at::GradMode::is_enabled() && (detail::is_tensor_that(args, requires_grad) || ...);
}

/// A backward kernel has no derivative of its own, so backward uses composed ops whenever it is
/// itself being differentiated or transformed.
inline bool needs_composed_backward(const at::Tensor& grad) {
  return at::GradMode::is_enabled() || needs_composed(grad);
}

/// Such a backward, by autograd on `composed(inputs)`. Inputs and their gradients may be undefined.
template <typename Composed>
variable_list differentiate(variable_list inputs, const at::Tensor& grad,
                            const Composed& composed) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  const auto is_wanted = [](const at::Tensor& input) {
    return input.defined() && input.requires_grad();
  };
  variable_list wanted;
  for (at::Tensor& input : inputs) {
    if (is_wanted(input)) {
      input = input.alias();  // A node of its own, in case one input was computed from another.
      wanted.push_back(input);
    }
  }
  const variable_list found =
      torch::autograd::grad({composed(inputs)}, wanted, {grad}, create_graph, create_graph);
  for (auto next = found.begin(); at::Tensor& input : inputs) {
    input = is_wanted(input) ? *next++ : at::Tensor();
  }
  return inputs;
}

/// Registers `kernel` for the devices that have kernels.
template <auto kernel>
void register_kernel(torch::Library& library, const char* name) {
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name, torch::dispatch(device, kernel));
  }
}

/// Defines an op whose results' sizes depend on its data. Only Python can give such an op its shape
/// inference; see sparseloom/_shape_inference.py.
template <const auto& op, auto kernel>
void define_sized_by_data_op(torch::Library& library, const char* signature) {
  library.set_python_module("sparseloom._shape_inference");
  library.def((std::string(op.name()) + signature).c_str(), {at::Tag::pt2_compliant_tag});
  register_kernel<std::remove_cvref_t<decltype(op)>::template kEntry<kernel>>(library, op.name());
}

/// Defines an op whose `kernel` also infers shapes: on meta tensors it returns its empty results.
template <const auto& op, auto kernel>
void define_op(torch::Library& library, const char* signature) {
  constexpr auto entry = std::remove_cvref_t<decltype(op)>::template kEntry<kernel>;
  library.def((std::string(op.name()) + signature).c_str(), {at::Tag::pt2_compliant_tag});
  register_kernel<entry>(library, op.name());
  library.impl(op.name(), torch::dispatch(c10::DispatchKey::Meta, entry));
}

namespace detail {

template <const auto& op, auto composed, typename Function, typename = decltype(composed)>
struct AutogradKernel;

template <const auto& op, auto composed, typename Function, typename Result, typename... Args>
struct AutogradKernel<op, composed, Function, Result (*)(Args...)> {
  static Result call(Args... args) {
    if (needs_composed(args...)) {
      return composed(args...);
    }
    return needs_gradient(args...) ? Function::apply(args...) : op.below_autograd(args...);
  }
};

}  // namespace detail

/// Defines an op with its kernel, its composed twin and its autograd Function.
template <const auto& op, auto kernel, auto composed, typename Function>
void define_differentiable_op(torch::Library& library, const char* signature) {
  using OpType = std::remove_cvref_t<decltype(op)>;
  constexpr auto autograd = &detail::AutogradKernel<op, composed, Function>::call;
  define_op<op, kernel>(library, signature);
  library.impl(op.name(),
               torch::dispatch(c10::DispatchKey::Autograd, OpType::template kEntry<autograd>));
  library.impl(op.name(), torch::dispatch(c10::DispatchKey::FuncTorchBatchedDecomposition,
                                          OpType::template kEntry<composed>));
}

/// Defines an op that only calls other ops, and so inherits all that they support.
template <typename Body>
void define_composite_op(torch::Library& library, const std::string& name, const char* signature,
                         Body* body) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), torch::dispatch(key, body));
  }
}

}  // namespace sparseloom
