#include "csrc/core/check.h"

#include <torch/library.h>

#include "csrc/core/launch.h"

namespace sparseloom {

std::string describe(const Fault& fault) {
  const auto& [kind, position, value, other, row] = fault;
  switch (kind) {
    case Fault::Kind::WrongStart:
      return c10::str("must start at 0, but position 0 has ", value);
    case Fault::Kind::WrongEnd:
      return c10::str("must end at the number of entries, ", other, ", but position ", position,
                      " has ", value);
    case Fault::Kind::Decreasing:
      return c10::str("must not decrease, but position ", position, " has ", value, " after ",
                      other);
    case Fault::Kind::OutOfRange:
      return c10::str("must be in the range [0, ", other, "), but position ", position, " has ",
                      value);
    case Fault::Kind::UnsortedInRow:
      return c10::str("must increase within a row, but row ", row, " has ", value, " after ", other,
                      " at position ", position);
    case Fault::Kind::UnsortedTuples:
      return c10::str("must be sorted and unique, but position ", position,
                      " does not come after position ", position - 1);
    case Fault::Kind::NotFinite:
      return c10::str(
          "is not finite (NaN, infinite, or too large to sum), so the step was refused ",
          "and no table changed; to skip such steps, use a GradScaler");
    case Fault::Kind::Masked:
      return c10::str("stores entry ", position, " with a value that masks it (0, or -100 and ",
                      "below), but every stored entry is attended to. Pass a pattern of only the ",
                      "entries to attend to: A.pattern for all of these, or for an additive mask ",
                      "Pattern.from_mask(mask). Scores to add go in bias");
    case Fault::Kind::None:
      break;
  }
  return {};
}

std::ostream& operator<<(std::ostream& stream, const Subject& subject) {
  return stream << subject.op << ": " << subject.argument;
}

void check() {
#ifdef SPARSELOOM_CUDA
  cuda::wait_and_raise(std::nullopt);
#endif
}

void check([[maybe_unused]] at::Device device) {
#ifdef SPARSELOOM_CUDA
  if (device.is_cuda()) {
    cuda::wait_and_raise(device);
  }
#endif
}

void raise_faults([[maybe_unused]] at::Device device, const Subject& subject,
                  c10::function_ref<void(Fault*)> launch_kernel) {
#ifdef SPARSELOOM_CUDA
  if (device.is_cuda()) {
    return launch_kernel(cuda::fault_slot(device, c10::str(subject)));
  }
#endif
  Fault fault;
  launch_kernel(&fault);
  if (fault.kind != Fault::Kind::None) {
    throw_fault(fault, c10::str(subject, " ", describe(fault)));
  }
}

void check_index_vector(const Subject& subject, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided, subject, " must be dense, but is ", tensor.layout());
  TORCH_CHECK(tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong, subject,
              " must be int32 or int64, but is ", tensor.dtype());
  TORCH_CHECK(tensor.dim() == 1, subject, " must have one dimension, but has shape ",
              tensor.sym_sizes());
}

void check_offsets(const Subject& subject, const at::Tensor& offsets, int64_t entries) {
  TORCH_CHECK(offsets.numel() > 0, subject, " must start at 0, but is empty");
  raise_faults(offsets.device(), subject, [&](Fault* fault) {
    launch(offsets.device(),
           CheckOffsetsArgs{indices_of(offsets), offsets.numel() - 1, entries, fault});
  });
}

void check_indices(const Subject& subject, const at::Tensor& indices, int64_t limit,
                   const at::Tensor& offsets, Repeats repeats) {
  const int64_t rows = offsets.defined() ? offsets.numel() - 1 : 0;
  raise_faults(indices.device(), subject, [&](Fault* fault) {
    launch(indices.device(),
           CheckIndicesArgs{indices_of(indices), indices.numel(), limit, indices_of(offsets), rows,
                            fault, repeats == Repeats::Allowed});
  });
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  library.def("check() -> ()", [] { check(); });
  library.def("_empty_cache() -> ()", &empty_cache);
}

}  // namespace sparseloom
