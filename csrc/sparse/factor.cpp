#include "csrc/sparse/factor.h"

#include <ATen/OpMathType.h>

#include "csrc/core/op.h"

namespace sparseloom {
namespace {

constexpr const char* kNotWhole =
    " must be a whole number with integer values, but is fractional or too large";
constexpr double kIntegerLimit = 0x1p63;

at::TensorOptions math_options(const at::Tensor& values) {
  return values.options().dtype(at::toOpMathType(values.scalar_type()));
}

}  // namespace

void check_factor(const Subject& subject, const at::Tensor& factor, const at::Tensor& values) {
  TORCH_CHECK(factor.layout() == at::kStrided && !factor.is_complex(), subject,
              " must be a dense tensor of real numbers, but is ", factor.toString());
  if (factor.dim() > 0 || !factor.is_cpu()) {
    check_same_device(subject, factor, values);
  }
  if (factor.dim() > 0 && factor.is_floating_point() && values.is_floating_point() &&
      factor.dtype() != math_options(values).dtype()) {
    check_like(subject, factor, "the values", values);
  }
}

at::Tensor factor_for(const Subject& subject, const at::Tensor& factor, const at::Tensor& values) {
  // A fill needs no copy from the host, which would wait and could not be captured in a graph.
  if (factor.device() != values.device() && is_plain(factor) && !needs_gradient(factor) &&
      !needs_composed(factor)) {
    return factor_for(subject, factor.item(), values);
  }
  if (factor.is_floating_point() && !values.is_floating_point()) {
    TORCH_CHECK(((factor.frac() == 0) & (factor.abs() < kIntegerLimit)).all().item<bool>(), subject,
                kNotWhole);
    return factor.to(at::kLong).to(math_options(values));
  }
  return factor.to(math_options(values));
}

at::Tensor factor_for(const Subject& subject, const at::Scalar& factor, const at::Tensor& values) {
  TORCH_CHECK(!factor.isComplex(), subject, " must be a real number, but is ", factor);
  if (values.is_floating_point()) {
    return at::scalar_tensor(factor, values.options().dtype(at::kDouble)).to(math_options(values));
  }
  TORCH_CHECK(!factor.isFloatingPoint() || std::fmod(factor.toDouble(), 1) == 0, subject,
              kNotWhole);
  return at::scalar_tensor(factor, values.options().dtype(at::kLong)).to(math_options(values));
}

at::Tensor like_factor(const at::Tensor& grad, const at::Tensor& factor) {
  return grad.reshape_symint(factor.sym_sizes()).to(factor.options());
}

}  // namespace sparseloom
