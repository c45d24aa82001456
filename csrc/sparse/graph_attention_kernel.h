// GAT's weights, with no scores stored: the softmax of `leaky_relu(u[i] + v[j] + bias[e])` over
// each row. Only for the CPU, and in a math type; elsewhere they are three ops.
#pragma once

#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

struct GraphScores {
  PatternView pattern;
  int64_t heads;
  Dtype dtype;
  double slope;
  const void* u;     // [batch * rows, heads]
  const void* v;     // [batch * columns, heads]
  const void* bias;  // [nnz, heads], or null
};

struct GraphAttentionArgs {
  GraphScores scores;
  void* weights;  // [nnz, heads]
};

struct GraphAttentionBackwardArgs {
  GraphScores scores;
  const void* weights;
  const void* grad_weights;
  void* grad_u;
  void* grad_v;
  void* grad_bias;  // or null
};

}  // namespace sparseloom
