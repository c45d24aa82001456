// Checks on index tensors. Errors name the op, the argument and the first bad position.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include "csrc/core/check_kernel.h"

#include <string_view>

namespace sparseloom {

/// What an error message is about, as in "sparse_matrix_add: b_col".
struct Subject {
  std::string_view op;
  std::string_view argument;
};
std::ostream& operator<<(std::ostream& stream, const Subject& subject);

/// How the message of `Fault::Kind::NotFinite` starts, for callers that recognise it.
inline constexpr std::string_view kNotFinite = "is not finite";

/// The message of a fault, to follow its subject.
std::string describe(const Fault& fault);

/// Waits for the GPUs, and raises the first bad index that their kernels found. Until it is raised,
/// here or by a later op, our kernels on that GPU do nothing. Returns at once if none has run.
void check();
/// The same for one device, and so nothing for the CPU.
void check(at::Device device);

/// Gives `launch_kernel` a place on `device` to record a fault, and raises what it records: at once
/// on the CPU, and on CUDA as `check` describes.
void raise_faults(at::Device device, const Subject& subject,
                  c10::function_ref<void(Fault*)> launch_kernel);

/// Requires a dense vector of int32 or int64. Reads no data.
void check_index_vector(const Subject& subject, const at::Tensor& tensor);

// These read the data of contiguous index vectors; see check_kernel.h for the rules.
void check_offsets(const Subject& subject, const at::Tensor& offsets, int64_t entries);
void check_indices(const Subject& subject, const at::Tensor& indices, int64_t limit,
                   const at::Tensor& offsets = {});

}  // namespace sparseloom
