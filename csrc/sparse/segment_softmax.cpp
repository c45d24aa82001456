// Softmax within groups that are named by an index, with PyTorch Geometric's signature.
#include <sparseloom/ops.h>

#include "csrc/core/op.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/softmax.h"
#include "csrc/sparse/transpose.h"

namespace sparseloom {
namespace {

constexpr std::string_view kSegmentSoftmax = "segment_softmax";

/// Without `num_nodes` there is room for as many groups as elements, so no size depends on data.
c10::SymInt group_count(const at::Tensor& index, const std::optional<c10::SymInt>& num_nodes) {
  c10::SymInt count = num_nodes.value_or(index.sym_size(0));
  TORCH_SYM_CHECK(count.sym_ge(0), kSegmentSoftmax, ": num_nodes must not be negative, but is ",
                  count);
  return count;
}

/// `index`, checked, and renumbered in order if it does not fit in `group_count`.
at::Tensor checked_groups(const at::Tensor& index, const std::optional<c10::SymInt>& num_nodes) {
  TORCH_CHECK(!num_nodes || num_nodes->expect_int() <= kMaxRows, kSegmentSoftmax,
              ": num_nodes must be at most 2^40, but is ", *num_nodes, "; it may be left out");
  at::Tensor groups = index.contiguous();
  check_indices({kSegmentSoftmax, "index"}, groups,
                num_nodes ? num_nodes->expect_int() : std::numeric_limits<int64_t>::max());
  if (num_nodes || groups.numel() == 0 || groups.max().item<int64_t>() < groups.numel()) {
    return groups;
  }
  return std::get<1>(at::_unique(groups, /*sorted=*/true, /*return_inverse=*/true))
      .to(groups.dtype());
}

/// The offsets of the groups, and the order that sorts `index` into them.
std::tuple<at::Tensor, at::Tensor> group_kernel(const at::Tensor& index,
                                                std::optional<c10::SymInt> num_nodes) {
  check_index_vector({kSegmentSoftmax, "index"}, index);
  const c10::SymInt count = group_count(index, num_nodes);
  if (index.is_meta()) {
    return {index.new_empty_symint({count + 1}), index.to(at::kLong).clone()};
  }
  return sort_into_groups(checked_groups(index, num_nodes), count.expect_int());
}

const Op<decltype(group_kernel)> group_op("sparseloom::_group");

// Asking a GPU would make the host wait, which costs more than sorting.
bool is_known_sorted(const at::Tensor& index) {
  return is_plain(index) && index.is_cpu() &&
         (index.slice(0, 1) >= index.slice(0, 0, -1)).all().item<bool>();
}

at::Tensor softmax_by_index(const at::Tensor& values, const at::Tensor& index,
                            std::optional<c10::SymInt> num_nodes) {
  check_index_vector({kSegmentSoftmax, "index"}, index);
  check_same_device({kSegmentSoftmax, "index"}, index, values);
  check_sizes({kSegmentSoftmax, "index"}, "the length of src along dim,", index.sym_sizes(),
              values.sym_sizes().slice(0, 1));
  if (is_known_sorted(index)) {
    const at::Tensor groups = checked_groups(index, num_nodes);
    const int64_t count = groups.numel() == 0 ? 0 : groups[-1].item<int64_t>() + 1;
    const at::Tensor ptr = at::_convert_indices_from_coo_to_csr(groups, count);
    return row_softmax(ptr, values, /*log=*/false);
  }
  const auto [ptr, order] = group_op(index, std::move(num_nodes));
  return unpermute(row_softmax(ptr, permute(values, order), /*log=*/false), order);
}

}  // namespace

at::Tensor segment_softmax(const at::Tensor& src, const std::optional<at::Tensor>& index,
                           const std::optional<at::Tensor>& ptr,
                           std::optional<c10::SymInt> num_nodes, int64_t dim) {
  TORCH_CHECK(index || ptr, kSegmentSoftmax, ": index or ptr must be given");
  check_floating({kSegmentSoftmax, "src"}, src);
  const at::Tensor values = src.movedim(wrap_dim(kSegmentSoftmax, dim, src.dim()), 0);
  const at::Tensor out = ptr ? row_softmax(*ptr, values, /*log=*/false)
                             : softmax_by_index(values, *index, std::move(num_nodes));
  return out.movedim(0, dim);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<group_op, group_kernel>(library,
                                    "(Tensor index, SymInt? num_nodes) -> (Tensor, Tensor)");
  define_composite_op(
      library, "segment_softmax",
      "(Tensor src, Tensor? index, Tensor? ptr=None, SymInt? num_nodes=None, int dim=0) -> Tensor",
      segment_softmax);
}

}  // namespace sparseloom
