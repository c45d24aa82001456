#pragma once

#include <vector>

#include "csrc/core/cuda/context.h"

namespace sparseloom::testing {

/// A context whose device memory is the heap. Kernels have finished when `run_cuda` returns.
class EmulatedContext final : public CudaContext {
 public:
  EmulatedContext() : CudaContext(nullptr, {&is_set_, &reported_}) {}

  /// The slot of the reported fault, or null.
  const Fault* reported() const { return reported_; }

 private:
  void* allocate(size_t bytes) override;

  int is_set_ = 0;
  Fault* reported_ = nullptr;
  std::vector<std::vector<char>> scratch_;
};

/// Runs the CUDA kernel for `args` in a fresh context.
template <typename Args>
void emulate(const Args& args) {
  EmulatedContext context;
  run_cuda(args, context);
}

/// Runs the CPU kernel for `args`.
template <typename Args>
void reference(const Args& args) {
  run_cpu<Isa::DEFAULT>(args);
}

}  // namespace sparseloom::testing
