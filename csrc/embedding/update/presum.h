// The one shortcut of the update: see cpu/presum.cpp. Its results are pieces like any others.
#pragma once

#include "csrc/embedding/table/table.h"
#include "csrc/embedding/update/presum_kernel.h"

namespace sparseloom {

/// Sums the gradients of some lookups by row, as backward delivers them.
class Presums {
 public:
  static bool suits(const Table& table, const Entries& entries);

  /// `launch` turns `entries` and `values`, which must live until then, into their merged form.
  void add(const Table& table, Entries& entries, at::Tensor& values, double room);
  /// Returns whether a sum overflowed.
  bool launch();

 private:
  struct Result {
    Entries entries;
    at::Tensor sums;
    Entries* given_entries;
    at::Tensor* given_values;
  };

  std::vector<PresumJob> jobs_;
  std::vector<Result> results_;
};

}  // namespace sparseloom
