// Attention reads only a matrix's pattern, so it refuses values that say otherwise.
#include <sparseloom/ops.h>

#include "csrc/core/check.h"
#include "csrc/core/launch.h"
#include "csrc/core/op.h"

namespace sparseloom {
namespace {

/// Returns a zero, since a tracer would drop an op whose result nothing uses.
at::Tensor check_unmasked_kernel(const at::Tensor& given) {
  if (!given.is_meta() && given.numel() > 0) {
    const at::Tensor values = given.contiguous();
    const int64_t entries = values.size(0);
    raise_faults(values.device(), {"attention", "A"}, [&](Fault* fault) {
      launch(values.device(), CheckUnmaskedArgs{dtype_of(values), input_of(values), entries,
                                                values.numel() / entries, fault});
    });
  }
  return at::zeros({}, given.options().dtype(at::kByte));
}

const Op<decltype(check_unmasked_kernel)> check_unmasked_op("sparseloom::_check_unmasked");

}  // namespace

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const CSR& a,
                     std::optional<double> scale, const std::optional<at::Tensor>& bias,
                     double dropout_p) {
  const at::Tensor zero = check_unmasked_op(a.values().detach());
  return attention(is_plain(zero) ? q : q + zero, k, v, a.pattern(), scale, bias, dropout_p);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<check_unmasked_op, check_unmasked_kernel>(library, "(Tensor values) -> Tensor");
}

}  // namespace sparseloom
