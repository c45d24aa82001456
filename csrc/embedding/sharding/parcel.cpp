#include "csrc/embedding/sharding/parcel.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "csrc/core/launch.h"
#include "csrc/core/parallel.h"
#include "csrc/embedding/lookup/batch.h"

namespace sparseloom {
namespace {

/// Enough for every dtype, and for a GPU's vector loads.
constexpr int64_t kAlignment = 16;

void copy_bytes(const std::byte* from, int64_t count, std::byte* to) {
  constexpr int64_t kBytesPerItem = 16;
  parallel_for(ceil_div(count, kBytesPerItem), 1, [&](int64_t begin, int64_t end) {
    std::copy(from + begin * kBytesPerItem, from + std::min(end * kBytesPerItem, count),
              to + begin * kBytesPerItem);
  });
}

}  // namespace

int64_t Parcel::Section::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(dtype));
}

Parcel::Parcel(int64_t ranks, size_t sections, at::Device device, Describe describe)
    : ranks_(ranks), sections_per_rank_(sections), bytes_by_rank_(ranks) {
  sections_.reserve(ranks * sections);
  int64_t total = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (size_t index = 0; index < sections; ++index) {
      const Section& section = sections_.emplace_back(describe(rank, index));
      const Section& first = sections_[index];
      TORCH_INTERNAL_ASSERT(section.dtype == first.dtype &&
                            at::IntArrayRef(section.sizes).slice(1) ==
                                at::IntArrayRef(first.sizes).slice(1));
      const int64_t bytes = ceil_div(section.bytes(), kAlignment) * kAlignment;
      starts_.push_back(total);
      bytes_by_rank_[rank] += bytes;
      total += bytes;
    }
  }
  bytes_ = empty_output({total}, at::device(device).dtype(at::kByte));
}

at::Tensor Parcel::section(int64_t rank, size_t index) const {
  const size_t position = position_of(rank, index);
  const auto& [sizes, dtype] = sections_[position];
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  // Not a chain of views, which would cost more than copying a small section.
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(bytes_.storage()), bytes_.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  view.unsafeGetTensorImpl()->set_storage_offset(starts_[position] / width);
  return view;
}

std::vector<at::Tensor> Parcel::sections_with_rows(size_t index) const {
  std::vector<at::Tensor> found;
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    if (rows_of(rank, index) > 0) {
      found.push_back(section(rank, index));
    }
  }
  return found;
}

std::span<std::byte> Parcel::host_bytes(int64_t rank, size_t index) const {
  const size_t position = position_of(rank, index);
  return {static_cast<std::byte*>(bytes_.mutable_data_ptr()) + starts_[position],
          static_cast<size_t>(sections_[position].bytes())};
}

Parcel::Section Parcel::whole(size_t index) const {
  Section all = sections_[index];
  for (int64_t rank = 1; rank < ranks_; ++rank) {
    all.sizes.front() += rows_of(rank, index);
  }
  return all;
}

at::Tensor Parcel::joined(size_t index) const {
  const auto [sizes, dtype] = whole(index);
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    if (rows_of(rank, index) == sizes.front()) {
      return section(rank, index);
    }
  }
  at::Tensor all = empty_output(sizes, bytes_.options().dtype(dtype));
  if (!bytes_.is_cpu()) {
    return at::cat_out(all, sections_with_rows(index));
  }
  auto* next = static_cast<std::byte*>(all.mutable_data_ptr());
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    const std::span<std::byte> own = host_bytes(rank, index);
    copy_bytes(own.data(), std::ssize(own), next);
    next += own.size();
  }
  return all;
}

void Parcel::fill(size_t index, const at::Tensor& source) const {
  const auto [sizes, dtype] = whole(index);
  if (sizes.front() == 0) {
    return;
  }
  TORCH_INTERNAL_ASSERT(source.sizes() == sizes);
  const at::Tensor rows = source.to(bytes_.device(), dtype).contiguous();
  if (!bytes_.is_cpu()) {
    const std::vector<at::Tensor> sections = sections_with_rows(index);
    std::vector<int64_t> counts(sections.size());
    std::ranges::transform(sections, counts.begin(), [](const auto& each) { return each.size(0); });
    return at::_foreach_copy_(sections, rows.split_with_sizes(counts));
  }
  const auto* next = static_cast<const std::byte*>(rows.const_data_ptr());
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    const std::span<std::byte> own = host_bytes(rank, index);
    copy_bytes(next, std::ssize(own), own.data());
    next += own.size();
  }
}

void Parcel::repeat(size_t index, const at::Tensor& source) const {
  if (const std::vector<at::Tensor> sections = sections_with_rows(index); !sections.empty()) {
    at::_foreach_copy_(sections, std::vector(sections.size(), source.to(sections[0].options())));
  }
}

void Parcel::gather(size_t index, const at::Tensor& matrix, const at::Tensor& rows) const {
  const at::ScalarType math_type = at::toOpMathType(matrix.scalar_type());
  const bool is_direct = matrix.device() == bytes_.device() && sections_[index].dtype == math_type;
  const std::vector<at::Tensor> outputs =
      is_direct ? sections_with_rows(index)
                : std::vector{empty_output({rows.numel(), matrix.size(1)},
                                           matrix.options().dtype(math_type))};
  LookupJobs jobs;
  const int64_t* next = rows.const_data_ptr<int64_t>();
  for (const at::Tensor& out : outputs) {
    jobs.add({.rows = next, .count = out.size(0), .entries = out.size(0)}, Combiner::Sum, matrix,
             out);
    next += out.size(0);
  }
  jobs.launch();
  if (!is_direct) {
    fill(index, outputs.front());
  }
}

}  // namespace sparseloom
