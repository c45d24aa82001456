// The trainer's linear maps on a CPU, in float32. Other devices leave them to torch.
#pragma once

#include <sparseloom/core/kernel.h>

namespace sparseloom {

struct LinearShape {
  int64_t rows;
  int64_t inputs;
  int64_t outputs;

  /// In the elements of `parallel_for`, each of which is worth about a vector of products.
  int64_t row_cost() const { return inputs * ceil_div(outputs, 16); }
};

struct FusedLinearArgs {
  LinearShape shape;
  const float* x;       // [rows, inputs]
  const float* weight;  // [outputs, inputs]
  const float* bias;    // [outputs]
  bool rectifies;
  float* out;  // [rows, outputs]
};

struct FusedLinearBackwardArgs {
  LinearShape shape;
  const float* x;
  const float* weight;
  const float* rectified;  // the result of forward if it rectified, else null
  const float* grad_out;
  float* grad_x;  // may be null
  int64_t parts;  // of the rows; each has sums of its own, and threads take them as they get free
  float* grad_weights;  // [parts, outputs, inputs]
  float* grad_biases;   // [parts, outputs]
};

}  // namespace sparseloom
