#include <ATen/Functions.h>
#include <sparseloom/bags.h>

#include "csrc/core/check.h"

namespace sparseloom {

Bags Bags::from_lists(const std::vector<std::vector<int64_t>>& ids,
                      const std::vector<std::vector<double>>& weights) {
  TORCH_CHECK(weights.empty() || weights.size() == ids.size(),
              "Bags.from_lists: weights must have one list for each of the ", ids.size(),
              " bags, but has ", weights.size());
  std::vector<int64_t> flat_ids;
  std::vector<double> flat_weights;
  std::vector<int64_t> offsets{0};
  for (size_t bag = 0; bag < ids.size(); ++bag) {
    flat_ids.insert(flat_ids.end(), ids[bag].begin(), ids[bag].end());
    offsets.push_back(std::ssize(flat_ids));
    if (!weights.empty()) {
      TORCH_CHECK(weights[bag].size() == ids[bag].size(), "Bags.from_lists: bag ", bag, " has ",
                  ids[bag].size(), " ids, but ", weights[bag].size(), " weights");
      flat_weights.insert(flat_weights.end(), weights[bag].begin(), weights[bag].end());
    }
  }
  return {at::tensor(flat_ids, at::kLong), at::tensor(offsets, at::kLong),
          weights.empty() ? at::Tensor() : at::tensor(flat_weights, at::kDouble)};
}

Bags Bags::from_sparse(const at::Tensor& sparse) {
  TORCH_CHECK(sparse.layout() != at::kStrided && sparse.dim() >= 2 && sparse.dense_dim() == 0,
              "Bags.from_sparse: expected a sparse tensor with at least two dimensions and no ",
              "dense ones, but got layout ", sparse.layout(), " and shape ", sparse.sizes());
  const at::Tensor coo = (sparse.is_sparse() ? sparse : sparse.to_sparse()).coalesce();
  const at::Tensor indices = coo.indices();
  const std::vector<int64_t> shape = sparse.sizes().slice(0, sparse.dim() - 1).vec();
  at::Tensor bag = indices[0];
  for (int64_t dim = 1; dim < std::ssize(shape); ++dim) {
    bag = bag * shape[dim] + indices[dim];
  }
  at::Tensor offsets = at::searchsorted(
      bag.contiguous(), at::arange(c10::multiply_integers(shape) + 1, indices.options()));
  if (sparse.is_floating_point()) {
    return {indices[-1], std::move(offsets), coo.values(), shape};
  }
  return {coo.values(), std::move(offsets), {}, shape};
}

Bags Bags::from_nested(const at::Tensor& ids, const at::Tensor& weights) {
  TORCH_CHECK(ids.dim() == 2, "Bags.from_nested: ids must have two dimensions, but have ",
              ids.dim());
  return from_rows(ids.unbind(), weights.defined() ? weights.unbind() : std::vector<at::Tensor>());
}

Bags Bags::from_rows(const std::vector<at::Tensor>& ids, const std::vector<at::Tensor>& weights) {
  TORCH_CHECK(!ids.empty(), "Bags.from_nested: ids must have at least one row");
  TORCH_CHECK(weights.empty() || std::ranges::equal(ids, weights, &at::Tensor::is_same_size),
              "Bags.from_nested: each row of weights must be as long as its row of ids");
  std::vector<int64_t> offsets{0};
  for (const at::Tensor& row : ids) {
    offsets.push_back(offsets.back() + row.numel());
  }
  return {at::cat(ids), at::tensor(offsets, ids.front().options().dtype(at::kLong)),
          weights.empty() ? at::Tensor() : at::cat(weights)};
}

at::Tensor Bags::lengths() const {
  TORCH_CHECK(offsets.defined(), "Bags.lengths: a plain tensor of ids has no bags");
  return shape.empty() ? offsets.diff() : offsets.diff().view(shape);
}

Pattern Bags::pattern() const {
  TORCH_CHECK(offsets.defined(), "Bags.pattern: a plain tensor of ids has no bags");
  check_index_vector({"Bags.pattern", "offsets"}, offsets);
  check_offsets({"Bags.pattern", "offsets"}, offsets.contiguous(), ids.numel());
  return {offsets, at::arange(ids.numel(), offsets.options()), {offsets.numel() - 1, ids.numel()}};
}

Bags Bags::to(at::Device device, bool non_blocking) const {
  const auto move = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(tensor.options().device(device), non_blocking) : tensor;
  };
  return {move(ids), move(offsets), move(weights), shape};
}

}  // namespace sparseloom
