// Ops on COO tensors of any rank. Their cost depends on the entries alone, never on the shape.
#pragma once

#include "csrc/sparse/merge.h"

namespace sparseloom {

struct Coo {
  at::Tensor indices;  // [nnz, rank], sorted and unique
  at::Tensor values;   // [nnz, *heads]
  Shape shape;
};

Coo merge(const Merge& op, const Coo& a, const Coo& b);
Coo mul(const Coo& a, const Coo& b);
Coo mul(const Coo& a, const at::Tensor& b);
Coo softmax(const Coo& a, int64_t dim, bool log);

}  // namespace sparseloom
