#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <sparseloom/core/launch.h>
#include <sparseloom/distributed/parcel.h>
#include <sparseloom/embedding/batch.h>

namespace sparseloom {
namespace {

/// Enough for every dtype, and for a GPU's vector loads.
constexpr int64_t kAlignment = 16;

}  // namespace

Parcel::Parcel(int64_t ranks, size_t sections, at::Device device, Describe describe)
    : sections_per_rank_(sections), bytes_by_rank_(ranks) {
  int64_t total = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (size_t index = 0; index < sections; ++index) {
      const Section& section = sections_.emplace_back(describe(rank, index));
      const auto width = static_cast<int64_t>(c10::elementSize(section.dtype));
      const int64_t bytes =
          ceil_div(c10::multiply_integers(section.sizes) * width, kAlignment) * kAlignment;
      starts_.push_back(total);
      bytes_by_rank_[rank] += bytes;
      total += bytes;
    }
  }
  bytes_ = empty_output({total}, at::device(device).dtype(at::kByte));
}

at::Tensor Parcel::section(int64_t rank, size_t index) const {
  const size_t position = rank * sections_per_rank_ + index;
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
  for (int64_t rank = 0; rank < std::ssize(bytes_by_rank_); ++rank) {
    if (sections_[rank * sections_per_rank_ + index].sizes.front() > 0) {
      found.push_back(section(rank, index));
    }
  }
  return found;
}

at::Tensor Parcel::joined(size_t index) const {
  const std::vector<at::Tensor> sections = sections_with_rows(index);
  if (sections.size() <= 1) {
    return sections.empty() ? section(0, index) : sections.front();
  }
  std::vector<int64_t> sizes = sections.front().sizes().vec();
  for (const at::Tensor& each : std::span(sections).subspan(1)) {
    sizes.front() += each.size(0);
  }
  at::Tensor all = empty_output(sizes, sections.front().options());
  return at::cat_out(all, sections);
}

void Parcel::fill(size_t index, const at::Tensor& source) const {
  const std::vector<at::Tensor> sections = sections_with_rows(index);
  if (!sections.empty()) {
    std::vector<int64_t> sizes(sections.size());
    std::ranges::transform(sections, sizes.begin(), [](const auto& each) { return each.size(0); });
    at::_foreach_copy_(sections, source.to(sections.front().options()).split_with_sizes(sizes));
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
