// Takes a batch's features in on a GPU: one copy for all that is on the host, one launch for all
// checks, and no wait.
#pragma once

#include <sparseloom/bags.h>

#include "csrc/embedding/lookup/lookup_kernel.h"
#include "csrc/embedding/table/table.h"

namespace sparseloom {

/// How `table` turns so many ids into rows, without the pointers.
ResolveArgs resolving(const Table& table, int64_t entries);

class Intake {
 public:
  /// Tensors of our own, which `launch` fills. Errors name `op`.
  Entries add(const std::string& op, const Table& table, const Bags& bags);
  void launch();

 private:
  /// Returns their addresses on the device, which last as long as `given_`.
  std::vector<const void*> bring_to_device();

  std::optional<at::Device> device_;
  std::vector<IntakeJob> jobs_;
  std::vector<at::Tensor> given_;  // each job's ids, offsets and weights
  std::vector<Entries> results_;
};

}  // namespace sparseloom
