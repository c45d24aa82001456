// Torch's ops on the stand-in: each runs its CPU kernel on host views of its arguments.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <cuda_runtime_api.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
constexpr c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA);

/// Most ops on sparse tensors are made of dense ones. These have CUDA kernels of their own.
constexpr std::string_view kSparseKernels[] = {"aten::_coalesce",
                                               "aten::_to_dense",
                                               "aten::add_",
                                               "aten::_sparse_mask_projection",
                                               "aten::add",
                                               "aten::mul",
                                               "aten::sparse_mask",
                                               "aten::_sparse_softmax",
                                               "aten::_sparse_log_softmax",
                                               "aten::_sparse_softmax_backward_data",
                                               "aten::_sparse_log_softmax_backward_data",
                                               "aten::mm",
                                               "aten::addmm",
                                               "aten::_sparse_sum_backward",
                                               "aten::index_select"};
constexpr std::string_view kMayMixDevices[] = {"aten::copy_", "aten::index",
                                               "aten::_index_put_impl_", "aten::_foreach_copy_"};

thread_local int depth = 0;  // of ops within an op, which are not counted

c10::impl::GenericList mapped(const c10::impl::GenericList& list,
                              c10::function_ref<void(c10::IValue&)> change) {
  c10::impl::GenericList result(list.elementType());
  for (c10::IValue item : list.vec()) {
    change(item);
    result.push_back(std::move(item));
  }
  return result;
}

/// The host's views of one call's arguments.
class Views {
 public:
  void replace(c10::IValue& value) {
    if (value.isTensor()) {
      value = view_of(value.toTensor());
    } else if (value.isDevice()) {
      value = at::Device(at::kCPU);
    } else if (value.isList()) {
      value = mapped(value.toList(), [&](c10::IValue& item) { replace(item); });
    }
  }

  void restore(c10::IValue& value) const {
    if (value.isTensor() && value.toTensor().defined()) {
      const auto found = std::ranges::find_if(
          pairs_, [&](const Pair& pair) { return pair.view.is_same(value.toTensor()); });
      value = found != pairs_.end() ? found->given : value.toTensor().to(kDevice);
    } else if (value.isList()) {
      value = mapped(value.toList(), [&](c10::IValue& item) { restore(item); });
    } else if (value.isCustomClass() &&
               value.type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::Work>>()) {
      value.toCustomClass<c10d::Work>()->wait();  // The views do not keep the memory.
    }
  }

  /// Sparse tensors were copied, and an op may have resized its output.
  void write_back(const c10::FunctionSchema& schema) const {
    if (schema.name().ends_with('_') && !pairs_.empty() && pairs_[0].given.is_sparse()) {
      pairs_[0].given.copy_(pairs_[0].view.to(kDevice));
    }
    for (const auto& [given, view] : pairs_) {
      if (given.is_cpu() || given.layout() != at::kStrided) {
        continue;
      }
      if (const c10::Storage &ours = given.storage(), &theirs = view.storage();
          theirs.data() != host_view_of(ours.data())) {
        ours.set_data_ptr_noswap(device_allocator()->allocate(theirs.nbytes()));
        ours.set_nbytes(theirs.nbytes());
        std::memcpy(host_view_of(ours.data()), theirs.data(), theirs.nbytes());
      }
      if (given.sizes() != view.sizes() || given.strides() != view.strides()) {
        given.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(),
                                                           view.storage_offset());
      }
    }
  }

  bool has_cpu_array() const {
    return std::ranges::any_of(
        pairs_, [](const Pair& pair) { return pair.given.is_cpu() && pair.given.dim() > 0; });
  }
  bool has_mask() const {
    return std::ranges::any_of(pairs_.begin() + 1, pairs_.end(), [](const Pair& pair) {
      return pair.given.scalar_type() == at::kBool;
    });
  }
  c10::DispatchKeySet keys() const {
    c10::DispatchKeySet keys = kCpu;
    for (const Pair& pair : pairs_) {
      if (pair.view.layout() != at::kStrided) {
        keys = keys.add(c10::computeDispatchKey(std::nullopt, pair.view.layout(), at::kCPU));
      }
    }
    return keys;
  }

 private:
  struct Pair {
    at::Tensor given;
    at::Tensor view;
  };

  at::Tensor view_of(const at::Tensor& given) {
    const auto found =
        std::ranges::find_if(pairs_, [&](const Pair& pair) { return pair.given.is_same(given); });
    if (!given.defined() || found != pairs_.end()) {
      return given.defined() ? found->view : given;
    }
    if (!given.is_cuda() || given.layout() != at::kStrided) {
      return pairs_.emplace_back(given, given.cpu()).view;
    }
    c10::Storage storage({}, given.storage().nbytes(),
                         c10::DataPtr(host_view_of(given.storage().data()), at::kCPU),
                         c10::GetCPUAllocator(), /*resizable=*/true);
    at::Tensor view =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kCpu, given.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(given.sizes(), given.strides(),
                                                      given.storage_offset());
    view._set_neg(given.is_neg());
    view._set_conj(given.is_conj());
    return pairs_.emplace_back(given, view).view;
  }

  std::vector<Pair> pairs_;
};

/// Whether the host would wait for a GPU in this call.
bool waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
           const Views& views) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    const at::Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    const at::Tensor& on_host = to.is_cpu() ? to : from;
    return on_host.is_cpu() && to.numel() > 0 &&
           !(arguments[2].toBool() && is_pinned(on_host.storage().data()));
  }
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    return views.has_mask() || views.has_cpu_array();
  }
  return name.starts_with("aten::_unique") || op.hasTag(at::Tag::dynamic_output_shape) ||
         op.hasTag(at::Tag::data_dependent_output);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::shared_ptr<void> leaving(nullptr, [](void*) { --depth; });
  const bool is_outermost = ++depth == 1;
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack given = torch::jit::last(*stack, schema.arguments().size()).vec();
  Views views;
  std::for_each(stack->end() - std::ssize(given), stack->end(),
                [&](c10::IValue& value) { views.replace(value); });
  TORCH_CHECK(!views.has_cpu_array() || std::ranges::count(kMayMixDevices, schema.name()) > 0,
              schema.name(),
              ": Expected all tensors to be on the same device, but found cuda:0 and cpu");
  if (is_outermost && schema.name() != "aten::resize_") {
    ++counts.launches;
    if (waits(op, given, views)) {
      TORCH_CHECK(!emulation::capturing, schema.name(),
                  " waits for the device, which a capture does not allow");
      ++counts.waits;
    }
  }
  op.redispatchBoxed(views.keys(), stack);
  views.write_back(schema);
  std::for_each(stack->end() - std::ssize(schema.returns()), stack->end(),
                [&](c10::IValue& value) { views.restore(value); });
}

/// For ops that touch no data.
void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kCpu, stack);
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, device_allocator(), kCuda, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kCuda,
                                           c10::dtype_or_default(dtype));
}

torch::CppFunction kernel_for(const std::string& name) {
  if (name == "aten::empty.memory_format") {
    return torch::CppFunction(TORCH_FN(empty));
  }
  if (name == "aten::empty_strided") {
    return torch::CppFunction(TORCH_FN(empty_strided));
  }
  return name.starts_with("aten::set_.") || name == "aten::is_set_to"
             ? torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>()
             : torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>();
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void replace_torch_kernels() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&silence);
  const std::map<std::string, torch::Library*> libraries{
      {"aten", new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__)},
      {"c10d", new torch::Library(torch::Library::IMPL, "c10d", std::nullopt, __FILE__, __LINE__)}};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& each : dispatcher.getAllOpNames()) {
    const auto library = libraries.find(std::string(each.getNamespace().value_or("")));
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(each);
    const auto is_view = [](const c10::Argument& result) {
      return result.alias_info() != nullptr && !result.alias_info()->isWrite();
    };
    if (library == libraries.end() || !op || std::ranges::any_of(op->schema().returns(), is_view) ||
        each.name == "aten::_efficientzerotensor") {
      continue;
    }
    const std::string name = c10::toString(each);
    const auto replace = [&](c10::DispatchKey key) {
      library->second->impl(name.c_str(), torch::dispatch(key, kernel_for(name)));
    };
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_") {
      replace(c10::DispatchKey::CUDA);
    }
    for (const auto key : {c10::DispatchKey::SparseCUDA, c10::DispatchKey::SparseCsrCUDA}) {
      if (std::ranges::count(kSparseKernels, each.name) > 0 && op->hasKernelForDispatchKey(key) &&
          each.overload_name != "out") {
        replace(key);
      }
    }
  }
}

}  // namespace stand_in
