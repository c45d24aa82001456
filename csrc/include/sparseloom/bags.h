#pragma once

#include <sparseloom/detail/macros.h>
#include <sparseloom/pattern.h>

#include <vector>

namespace SPARSELOOM_API sparseloom {

/// The ids of one feature in one batch. Bag `i` is `ids[offsets[i]:offsets[i + 1]]`.
struct Bags {
  at::Tensor ids;              // [entries], int32 or int64
  at::Tensor offsets;          // [bags + 1]
  at::Tensor weights;          // [entries], or undefined for ones; may require a gradient
  std::vector<int64_t> shape;  // how the bags are arranged in the result; empty for [bags]

  Bags() = default;
  /// A plain tensor of ids, of any shape. It has no offsets, and its lookup is a gather.
  Bags(at::Tensor plain_ids) : ids(std::move(plain_ids)) {}
  Bags(at::Tensor ids, at::Tensor offsets, at::Tensor weights = {}, std::vector<int64_t> shape = {})
      : ids(std::move(ids)),
        offsets(std::move(offsets)),
        weights(std::move(weights)),
        shape(std::move(shape)) {}

  static Bags from_lists(const std::vector<std::vector<int64_t>>& ids,
                         const std::vector<std::vector<double>>& weights = {});

  /// One bag for each row of a torch.sparse tensor. Integer values are the ids, as in TensorFlow.
  /// Floating values are weights, and their columns are the ids.
  static Bags from_sparse(const at::Tensor& sparse);

  /// One bag for each row of a nested tensor of shape `[batch, ragged]`.
  static Bags from_nested(const at::Tensor& ids, const at::Tensor& weights = {});
  /// The same from its rows.
  static Bags from_rows(const std::vector<at::Tensor>& ids,
                        const std::vector<at::Tensor>& weights = {});

  at::Tensor lengths() const;

  /// The `bags x entries` matrix that says which rows of an unpooled feature belong to which bag.
  Pattern pattern() const;

  Bags to(at::Device device, bool non_blocking = false) const;
};

}  // namespace SPARSELOOM_API sparseloom
