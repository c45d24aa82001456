#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

namespace sparseloom {

/// One side of an all-to-all: for each rank the same number of sections, all in one buffer. The
/// sections of one index differ only in their number of rows. They are written and read together,
/// in rank order, so that the number of kernels does not grow with the ranks.
class Parcel {
 public:
  struct Section {
    at::DimVector sizes;
    at::ScalarType dtype;

    int64_t bytes() const;
  };
  using Describe = c10::function_ref<Section(int64_t rank, size_t index)>;

  Parcel(int64_t ranks, size_t sections, at::Device device, Describe describe);

  /// A contiguous view.
  at::Tensor section(int64_t rank, size_t index) const;
  /// The sections end to end: a view if only one has rows, and else a copy.
  at::Tensor joined(size_t index) const;

  /// Deals out the rows of `source`.
  void fill(size_t index, const at::Tensor& source) const;
  /// Gives all of `source` to each section that has rows.
  void repeat(size_t index, const at::Tensor& source) const;
  /// Deals out the rows of a matrix that `rows` names, or zeros where that is negative.
  void gather(size_t index, const at::Tensor& matrix, const at::Tensor& rows) const;

 private:
  friend class Channel;

  size_t position_of(int64_t rank, size_t index) const { return rank * sections_per_rank_ + index; }
  int64_t rows_of(int64_t rank, size_t index) const {
    return sections_[position_of(rank, index)].sizes.front();
  }
  /// Of the sections end to end.
  Section whole(size_t index) const;
  std::vector<at::Tensor> sections_with_rows(size_t index) const;
  /// In host memory, `fill` and `joined` copy these, since views and ops would cost more than that.
  std::span<std::byte> host_bytes(int64_t rank, size_t index) const;

  int64_t ranks_;
  size_t sections_per_rank_;
  std::vector<Section> sections_;
  std::vector<int64_t> starts_;  // of each section, in bytes
  std::vector<int64_t> bytes_by_rank_;
  at::Tensor bytes_;
};

}  // namespace sparseloom
