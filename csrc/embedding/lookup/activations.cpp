#include <ATen/Functions.h>
#include <sparseloom/activations.h>

#include <mutex>

#include "csrc/core/op.h"
#include "csrc/embedding/lookup/tie.h"

namespace sparseloom {
namespace {

using Signature = at::Tensor(const at::Tensor&, const at::Tensor&, int64_t, int64_t);
const Op<Signature> activations_op("sparseloom::tpu_embedding_activations");
const Op<Signature> deposit_op("sparseloom::_deposit_gradient");

/// `value`, with a derivative of zero with respect to `other`.
at::Tensor depending_on(const at::Tensor& other, const at::Tensor& value) {
  return value + other.flatten().narrow(0, 0, 0).sum().to(value.options());
}

struct Tie : torch::autograd::Function<Tie> {
  static variable_list forward(AutogradContext* context, const at::Tensor& variable,
                               const std::optional<at::Tensor>& input,
                               const c10::intrusive_ptr<ActivationSource>& source) {
    // Not save_for_backward: a hook that offloads saved tensors would swap in a copy.
    context->saved_data["variable"] = variable;
    context->saved_data["source"] = c10::IValue::make_capsule(source);
    context->saved_data["has_input"] = input.has_value();
    context->set_materialize_grads(false);
    return source->produce(variable, input.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      const at::NoGradGuard no_grad;
      result[0] = c10::static_intrusive_pointer_cast<ActivationSource>(
                      context->saved_data["source"].toCapsule())
                      ->receive(context->saved_data["variable"].toTensor(), gradients);
    }
    if (context->saved_data["has_input"].toBool()) {
      result[1] = gradients[0];
      if (result[0].defined() && needs_gradient(result[1])) {
        result[0] = depending_on(result[1], result[0]);  // So that it can be differentiated again.
      }
    }
    return result;
  }
};

/// A variable's mailbox hangs on its memory. It therefore dies with the variable, and compiled code
/// finds it through any alias. Variables that share a storage differ in their offset.
struct StorageMail {
  c10::DataPtr memory;
  std::map<int64_t, Mailbox> by_offset;

  static void destroy(void* mail) { delete static_cast<StorageMail*>(mail); }
};

std::mutex mail_mutex;

Mailbox& mailbox_of(const at::Tensor& variable) {
  c10::DataPtr& memory = variable.storage().mutable_data_ptr();
  if (memory.get_deleter() != &StorageMail::destroy) {
    void* data = memory.get();
    const c10::Device device = memory.device();
    auto* mail = new StorageMail{std::move(memory)};
    memory = c10::DataPtr(data, mail, &StorageMail::destroy, device);
  }
  return static_cast<StorageMail*>(memory.get_context())->by_offset[variable.storage_offset()];
}

at::Tensor deposit(const at::Tensor& variable, const at::Tensor& gradient, int64_t table_id,
                   int64_t lookup_id) {
  const at::NoGradGuard no_grad;
  const std::lock_guard lock(mail_mutex);
  at::Tensor& stored = mailbox_of(variable)[{table_id, lookup_id}];
  if (stored.defined()) {
    TORCH_CHECK(stored.sizes() == gradient.sizes(), "tpu_embedding_activations: gradients under (",
                table_id, ", ", lookup_id, ") must have one shape to be added, but have ",
                stored.sizes(), " and ", gradient.sizes(), "; call take_gradients between them");
    stored = stored + gradient;
  } else {
    stored = gradient.clone(at::MemoryFormat::Contiguous);
  }
  return at::zeros_like(variable);
}

at::Tensor deposit_shape(const at::Tensor& variable, const at::Tensor& /*gradient*/,
                         int64_t /*table_id*/, int64_t /*lookup_id*/) {
  return at::empty_like(variable);
}

at::Tensor copy_activations(const at::Tensor& variable, const at::Tensor& activations,
                            int64_t table_id, int64_t lookup_id) {
  TORCH_CHECK(variable.is_floating_point() && variable.layout() == at::kStrided,
              "tpu_embedding_activations: embedding_variable must be dense and floating, but is ",
              variable.layout(), " and ", variable.dtype());
  TORCH_CHECK(activations.is_floating_point(),
              "tpu_embedding_activations: sliced_activations must be floating, but is ",
              activations.dtype());
  TORCH_CHECK(table_id >= 0, "tpu_embedding_activations: table_id must not be negative, but is ",
              table_id);
  TORCH_CHECK(lookup_id >= 0, "tpu_embedding_activations: lookup_id must not be negative, but is ",
              lookup_id);
  return activations.clone();
}

class MailboxSource final : public ActivationSource {
 public:
  MailboxSource(int64_t table_id, int64_t lookup_id) : table_id_(table_id), lookup_id_(lookup_id) {}

  variable_list produce(const at::Tensor& variable, const at::Tensor& input) override {
    return {activations_op.below_autograd(variable, input, table_id_, lookup_id_)};
  }

  at::Tensor receive(const at::Tensor& variable, const variable_list& gradients) override {
    return gradients[0].defined()
               ? deposit_op.below_autograd(variable, gradients[0], table_id_, lookup_id_)
               : at::Tensor();
  }

 private:
  int64_t table_id_;
  int64_t lookup_id_;
};

/// Transforms are pure, so under torch.func nothing reaches the mailbox.
at::Tensor composed(const at::Tensor& variable, const at::Tensor& activations, int64_t table_id,
                    int64_t lookup_id) {
  return depending_on(variable, copy_activations(variable, activations, table_id, lookup_id));
}

at::Tensor with_autograd(const at::Tensor& variable, const at::Tensor& activations,
                         int64_t table_id, int64_t lookup_id) {
  if (inside_torch_func()) {
    return composed(variable, activations, table_id, lookup_id);
  }
  if (needs_composed(variable, activations)) {
    // The primals take the usual path, so that a backward after forward mode is still collected.
    const at::Tensor result =
        with_autograd(variable._fw_primal(0), activations._fw_primal(0), table_id, lookup_id);
    const at::Tensor& tangent = activations._fw_grad(0);
    return at::_make_dual(result, tangent.defined() ? tangent.clone() : at::zeros_like(result), 0);
  }
  return tie(variable, activations, c10::make_intrusive<MailboxSource>(table_id, lookup_id))[0];
}

/// The keys, two numbers for each, and the gradients.
std::tuple<std::vector<int64_t>, variable_list> take_as_lists(const at::Tensor& variable) {
  std::vector<int64_t> keys;
  variable_list gradients;
  for (auto& [key, gradient] : take_gradients(variable)) {
    keys.insert(keys.end(), {key.first, key.second});
    gradients.push_back(std::move(gradient));
  }
  return {std::move(keys), std::move(gradients)};
}

}  // namespace

variable_list tie(const at::Tensor& variable, const std::optional<at::Tensor>& input,
                  c10::intrusive_ptr<ActivationSource> source) {
  return Tie::apply(variable, input, std::move(source));
}

at::Tensor tpu_embedding_activations(const at::Tensor& embedding_variable,
                                     const at::Tensor& sliced_activations, int64_t table_id,
                                     int64_t lookup_id) {
  return activations_op(embedding_variable, sliced_activations, table_id, lookup_id);
}

Mailbox take_gradients(const at::Tensor& embedding_variable) {
  const std::lock_guard lock(mail_mutex);
  return std::exchange(mailbox_of(embedding_variable), {});
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  using c10::DispatchKey;
  const char* name = "tpu_embedding_activations";
  library.def(
      "tpu_embedding_activations(Tensor embedding_variable, Tensor sliced_activations, "
      "int table_id, int lookup_id) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  register_kernel<copy_activations>(library, name);
  library.impl(name, torch::dispatch(DispatchKey::Meta, TORCH_FN(copy_activations)));
  library.impl(name, torch::dispatch(DispatchKey::Autograd, TORCH_FN(with_autograd)));
  library.impl(name,
               torch::dispatch(DispatchKey::FuncTorchBatchedDecomposition, TORCH_FN(composed)));

  library.def(
      "_deposit_gradient(Tensor variable, Tensor gradient, int table_id, int lookup_id) -> Tensor");
  register_kernel<deposit>(library, "_deposit_gradient");
  library.impl("_deposit_gradient", torch::dispatch(DispatchKey::Meta, TORCH_FN(deposit_shape)));
  library.def("_take_gradients(Tensor variable) -> (int[], Tensor[])", TORCH_FN(take_as_lists));
}

}  // namespace sparseloom
