// For callers who keep their own tables and want only the activations' gradients.
#pragma once

#include <ATen/core/Tensor.h>
#include <sparseloom/detail/macros.h>

#include <map>

namespace SPARSELOOM_API sparseloom {

/// A copy of `sliced_activations`. Backward adds its gradient to the mailbox of
/// `embedding_variable`, a small trainable tensor, under `(table_id, lookup_id)`.
at::Tensor tpu_embedding_activations(const at::Tensor& embedding_variable,
                                     const at::Tensor& sliced_activations, int64_t table_id,
                                     int64_t lookup_id);

using Mailbox = std::map<std::pair<int64_t, int64_t>, at::Tensor>;

/// Returns and clears what backward collected for a variable.
Mailbox take_gradients(const at::Tensor& embedding_variable);

}  // namespace SPARSELOOM_API sparseloom
