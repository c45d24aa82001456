#pragma once

#include "arrays.h"
#include "context.h"

namespace sparseloom::testing {

/// An array that a kernel writes. See `are_close` for `magnitude`.
struct Output {
  Array& array;
  double magnitude = 0;
};

/// Runs both devices' kernels from the same start, and leaves the CPU's results in the outputs.
template <typename Args>
void expect_same(const Args& args, const std::vector<Output>& outputs) {
  std::vector<Array> others;
  others.reserve(outputs.size());
  for (const Output& output : outputs) {
    others.push_back(output.array);
  }
  emulate(args);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].array.swap_contents(others[i]);
  }
  reference(args);
  for (size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_TRUE(are_close(others[i], outputs[i].array, outputs[i].magnitude)) << "output " << i;
  }
}

}  // namespace sparseloom::testing
