// Checks on index tensors. Errors name the op, the argument and the first bad position.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <sparseloom/runtime.h>

#include <string_view>

#include "csrc/core/check_kernel.h"

namespace sparseloom {

/// What an error message is about, as in "sparse_matrix_add: b_col".
struct Subject {
  std::string_view op;
  std::string_view argument;
};
std::ostream& operator<<(std::ostream& stream, const Subject& subject);

/// The message of a fault, to follow its subject.
std::string describe(const Fault& fault);

/// Throws c10::Error, or NotFiniteGradient if that is the fault.
[[noreturn]] inline void throw_fault(const Fault& fault, const std::string& message) {
  if (fault.kind == Fault::Kind::NotFinite) {
    throw NotFiniteGradient({__func__, __FILE__, __LINE__}, message);
  }
  C10_THROW_ERROR(Error, message);
}

/// `check()` for one device, and so nothing for the CPU.
void check(at::Device device);

/// Gives `launch_kernel` a place on `device` to record a fault, and raises what it records: at once
/// on the CPU, and on CUDA as `check` describes.
void raise_faults(at::Device device, const Subject& subject,
                  c10::function_ref<void(Fault*)> launch_kernel);

/// Requires a dense vector of int32 or int64. Reads no data.
void check_index_vector(const Subject& subject, const at::Tensor& tensor);

/// Whether a row may have one column several times.
enum class Repeats { Refused, Allowed };

// These read the data of contiguous index vectors; see check_kernel.h for the rules.
void check_offsets(const Subject& subject, const at::Tensor& offsets, int64_t entries);
void check_indices(const Subject& subject, const at::Tensor& indices, int64_t limit,
                   const at::Tensor& offsets = {}, Repeats repeats = Repeats::Refused);

}  // namespace sparseloom
