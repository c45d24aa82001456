#include "csrc/core/launch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>

#include "csrc/core/allocator.h"

namespace sparseloom {

Isa cpu_isa() {
  static const Isa isa = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Isa::AVX512 : name == "AVX2" ? Isa::AVX2 : Isa::DEFAULT;
  }();
  return isa;
}

Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Dtype::Float32;
    case at::kDouble:
      return Dtype::Float64;
    case at::kBFloat16:
      return Dtype::BFloat16;
    case at::kHalf:
      return Dtype::Float16;
    case at::kByte:
      return Dtype::UInt8;
    case at::kChar:
      return Dtype::Int8;
    case at::kShort:
      return Dtype::Int16;
    case at::kInt:
      return Dtype::Int32;
    case at::kLong:
      return Dtype::Int64;
    default:
      C10_THROW_ERROR(TypeError, c10::str("sparseloom has no kernels for ", tensor.scalar_type()));
  }
}

at::Tensor empty_output(at::IntArrayRef sizes, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) {
    return at::empty(sizes, options);
  }
  return at::detail::empty_generic(sizes, result_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   options.dtype().toScalarType(), std::nullopt);
}

bool is_ours_alone(const at::Tensor& tensor) {
  // Borrowed and shared memory is not resizable.
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable() && tensor.storage().nbytes() == tensor.nbytes() &&
         tensor.is_contiguous() && !tensor.requires_grad();
}

}  // namespace sparseloom
