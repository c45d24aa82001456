// What concerns the library as a whole.
#pragma once

#include <c10/util/Exception.h>
#include <sparseloom/detail/macros.h>

namespace SPARSELOOM_API sparseloom {

/// Waits for the GPUs, and raises the first bad index that their kernels found. Until it is raised,
/// here or by a later op, our kernels on that GPU do nothing. Returns at once if none has run.
void check();

/// Frees the host memory that is kept for later results.
void empty_cache();

/// An update was refused, and changed nothing. A GPU reports it from some later call.
class NotFiniteGradient : public c10::Error {
 public:
  using c10::Error::Error;
};

}  // namespace SPARSELOOM_API sparseloom
