// From coordinates in any order to a matrix.
#pragma once

#include <sparseloom/csr.h>

#include "csrc/core/check.h"

namespace sparseloom {

/// That `indices` are `[rank, nnz]` integers, for a rank of 2 or 3.
void check_coordinates(const Subject& subject, const at::Tensor& indices, size_t rank);

/// Sorts the entries, and sums those with the same coordinates.
CSR coalesce(const Subject& indices_subject, const at::Tensor& indices,
             const Subject& values_subject, const at::Tensor& values, c10::SymIntArrayRef shape);

}  // namespace sparseloom
