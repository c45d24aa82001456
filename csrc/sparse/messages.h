#pragma once

#include <sparseloom/ops.h>

namespace sparseloom {

/// `weights` may be undefined. With `y` this gives the scores, and else the sum, maximum or
/// minimum. All are of one math type.
at::Tensor pass_messages(const Pattern& pattern, const at::Tensor& weights, const at::Tensor& y,
                         const Messages& messages, Reduce reduce);

}  // namespace sparseloom
