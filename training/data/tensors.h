// Where rows become tensors.
#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>

#include "training/data/batch.h"
#include "training/data/rows.h"
#include "training/data/spec.h"

namespace sparseloom::training {

template <typename To, typename From>
at::Tensor to_tensor(const std::vector<From>& values, bool pinned) {
  at::Tensor tensor = at::empty({std::ssize(values)},
                                at::dtype(c10::CppTypeToScalarType<To>()).pinned_memory(pinned));
  std::ranges::transform(values, tensor.mutable_data_ptr<To>(),
                         [](From value) { return static_cast<To>(value); });
  return tensor;
}

FeatureValues to_values(const Column& column, int64_t rows, const FeatureSpec& feature,
                        bool pinned);
Batch to_batch(Rows rows, const DataSpec& spec, bool with_labels, bool pinned);

}  // namespace sparseloom::training
