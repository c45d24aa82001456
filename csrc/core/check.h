// Checks on index tensors. Errors name the op, the argument and the first bad position.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <sparseloom/core/check_kernel.h>

#include <string_view>

namespace sparseloom {

/// What an error message is about, as in "sparse_matrix_add: b_col".
struct Subject {
  std::string_view op;
  std::string_view argument;
};
std::ostream& operator<<(std::ostream& stream, const Subject& subject);

/// Gives `launch_kernel` a place on `device` to record a fault, and raises what it records.
void raise_faults(at::Device device, const Subject& subject,
                  c10::function_ref<void(Fault*)> launch_kernel);

/// Requires a dense vector of int32 or int64. Reads no data.
void check_index_vector(const Subject& subject, const at::Tensor& tensor);

// These read the data of contiguous index vectors; see check_kernel.h for the rules.
void check_offsets(const Subject& subject, const at::Tensor& offsets, int64_t entries);
void check_indices(const Subject& subject, const at::Tensor& indices, int64_t limit,
                   const at::Tensor& offsets = {});

}  // namespace sparseloom
