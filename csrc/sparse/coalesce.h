// From coordinates in any order to a matrix.
#pragma once

#include <sparseloom/csr.h>

#include "csrc/core/check.h"

namespace sparseloom {

/// That `indices` are `[rank, nnz]` integers, for a rank of 2 or 3.
void check_coordinates(const Subject& subject, const at::Tensor& indices, size_t rank);

struct Sorted {
  Pattern pattern;
  at::Tensor order;  // which coordinate each entry is, as int64
};

/// A stable sort, after which equal coordinates are still entries of their own.
Sorted sort_entries(const Subject& subject, const at::Tensor& indices, c10::SymIntArrayRef shape);

/// The entries at some increasing `positions`.
Pattern some_entries(const Pattern& pattern, const at::Tensor& positions);

struct Distinct {
  Pattern pattern;
  Pattern members;  // whose row i lists the entries that make up entry i
};

/// `CSR::coalesce`, also for a pattern that has no cache to say whether it repeats a place.
CSR sum_repeats(const CSR& a);

/// Sorts the entries, and sums those with the same coordinates.
CSR coalesce(const Subject& indices_subject, const at::Tensor& indices,
             const Subject& values_subject, const at::Tensor& values, c10::SymIntArrayRef shape);

}  // namespace sparseloom
