#pragma once

#include <sparseloom/core/kernel.h>

#include <span>

namespace sparseloom {

/// One vector of each example.
struct Field {
  const void* values;  // [examples, width], with rows `stride` apart
  void* gradient;      // the same; only in backward
  int64_t stride;
};

/// How many pairs there are among the first `fields` fields.
SPARSELOOM_HOST_DEVICE constexpr int64_t pairs_among(int64_t fields) {
  return fields * (fields - 1) / 2;
}

/// The product of field `i` with field `j < i` goes to column `pairs_among(i) + j`.
struct PairProductsArgs {
  std::span<const Field> fields;  // in host memory
  int64_t examples;
  int64_t width;
  Dtype dtype;  // Float32 or Float64
  void* out;    // [examples, pairs], with rows `stride` apart
  int64_t stride;
};

struct PairProductsBackwardArgs {
  std::span<const Field> fields;  // in host memory
  int64_t examples;
  int64_t width;
  Dtype dtype;           // Float32 or Float64
  const void* grad_out;  // [examples, pairs], with rows `stride` apart
  int64_t stride;
};

}  // namespace sparseloom
