// How ops meet the dispatcher and autograd.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/CallOnce.h>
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

/// Registers `kernel` for the devices that have kernels.
template <auto kernel>
void register_kernel(torch::Library& library, const char* name) {
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl(name, torch::dispatch(device, TORCH_FN(kernel)));
  }
}

}  // namespace sparseloom
