#include <sparseloom/masks.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/coalesce.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/union.h"

namespace sparseloom {
namespace {

/// The shape of what two patterns make together.
Shape joint_shape(std::string_view op, c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  TORCH_CHECK((a[a.size() - 2] == 1) == (b[b.size() - 2] == 1), op, ": the patterns have shapes ",
              a, " and ", b, "; expand a mask of keys to a row for each query before from_mask");
  const size_t shared = std::min(a.size(), b.size());
  check_sizes({op, "the second pattern"}, "the sizes of the first,", b.slice(b.size() - shared),
              a.slice(a.size() - shared));
  return concat(a.size() > b.size() ? a : b, {});
}

/// Without repeats, and once for each matrix of `shape`.
Pattern as_mask(const Pattern& given, c10::SymIntArrayRef shape) {
  const at::Tensor marks = given.stored_col().new_zeros_symint({given.sym_nnz()}, at::kByte);
  Pattern pattern = sum_repeats({given, marks}).pattern();
  if (pattern.sym_shape().size() == shape.size()) {
    return pattern;
  }
  const at::Tensor lengths = pattern.stored_crow().diff().repeat_symint({shape[0]});
  return Pattern::from_symint(offsets_of(lengths),
                              pattern.stored_col().to(at::kLong).repeat_symint({shape[0]}), shape);
}

/// The columns are a running sum of steps, which are 1 except where a row starts.
std::tuple<at::Tensor, at::Tensor> band_kernel(const at::Tensor& given) {
  const at::Tensor ranges = Band(given).ranges().clamp(0, given.size(-2)).reshape({-1, 2});
  const at::Tensor lengths = ranges.diff().squeeze(1).clamp_min(0);
  const at::Tensor crow = offsets_of(lengths);
  const at::Tensor rows = lengths.nonzero().squeeze(1);
  const at::Tensor filled = ranges.index_select(0, rows);
  const at::Tensor lasts_before =
      at::constant_pad_nd(filled.select(1, 1) - 1, {1, 0}).slice(0, 0, -1);
  const at::Tensor col = empty_output({crow[-1].item<int64_t>()}, crow.options()).fill_(1);
  col.index_copy_(0, crow.index_select(0, rows), filled.select(1, 0) - lasts_before).cumsum_(0);
  return {crow, col};
}

const Op<decltype(band_kernel)> band_op("sparseloom::_band");

}  // namespace

Band::Band(at::Tensor ranges) : ranges_(std::move(ranges)) {
  TORCH_CHECK(ranges_.scalar_type() == at::kLong && (ranges_.dim() == 2 || ranges_.dim() == 3) &&
                  ranges_.sym_size(-1) == 2,
              "Band: ranges must be int64 of shape [B?, n, 2], but are ", ranges_.dtype(),
              " of shape ", ranges_.sym_sizes());
}

Band Band::window(const c10::SymInt& n, const c10::SymInt& left, const c10::SymInt& right,
                  at::Device device) {
  TORCH_CHECK(n >= 0 && left >= 0 && right >= 0, "window: n, left and right must not be negative, ",
              "but are ", n, ", ", left, " and ", right);
  const at::Tensor tokens = at::arange(n, at::device(device).dtype(at::kLong));
  return Band(at::stack({tokens - left.min(n), tokens + (right.min(n) + 1)}, -1).clamp(0, n));
}

Band Band::causal(const c10::SymInt& n, at::Device device) {
  TORCH_CHECK(n >= 0, "causal: n must not be negative, but is ", n);
  return window(n, n, 0, device);
}

Band Band::documents(const at::Tensor& lengths) {
  TORCH_CHECK(at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false) &&
                  (lengths.dim() == 1 || lengths.dim() == 2),
              "documents: lengths must be integers of shape [B?, documents], but are ",
              lengths.dtype(), " of shape ", lengths.sym_sizes());
  const at::Tensor totals = lengths.sum(-1).flatten();
  if (is_plain(lengths)) {
    TORCH_CHECK(!(lengths < 0).any().item<bool>(), "documents: lengths must not be negative");
    TORCH_CHECK(!totals.diff().any().item<bool>(), "documents: each example must have the same ",
                "number of tokens, but they have from ", totals.min().item(), " to ",
                totals.max().item(), "; count the padding as a document");
  }
  const at::Tensor ends = lengths.cumsum(-1);
  const at::Tensor ranges = at::stack({ends - lengths, ends}, -1)
                                .view({-1, 2})
                                .repeat_interleave(lengths.flatten().to(at::kLong), 0);
  return Band(lengths.dim() == 1 ? ranges : ranges.unflatten_symint(0, {lengths.sym_size(0), -1}));
}

Shape Band::sym_shape() const {
  return concat(ranges_.sym_sizes().slice(0, ranges_.dim() - 1), ranges_.sym_size(-2));
}

Pattern Band::pattern() const {
  if (is_plain(ranges_)) {
    const auto [crow, col] = band_kernel(ranges_);
    return PatternCache::adopt(crow, col, sym_shape());
  }
  const auto [crow, col] = band_op(ranges_);
  return Pattern::from_stored(crow, col, sym_shape());
}

Pattern pattern_of_mask(const at::Tensor& given) {
  const at::Tensor mask = given.dim() == 4 && given.sym_size(1) == 1 ? given.squeeze(1) : given;
  TORCH_CHECK(mask.layout() == at::kStrided && (mask.dim() == 2 || mask.dim() == 3),
              "from_mask: the mask must be dense, of shape [M, N], [B, M, N] or [B, 1, M, N], ",
              "since all heads share a pattern, but has shape ", given.sym_sizes());
  if (mask.scalar_type() == at::kBool) {
    return CSR::from_dense(mask).pattern();
  }
  TORCH_CHECK(mask.is_floating_point(), "from_mask: the mask must be boolean or floating, but is ",
              mask.dtype(), "; if 1 means attend, pass mask.bool()");
  constexpr const char* kMessage =
      "from_mask: an additive mask may hold only 0 to attend, and minus infinity (or -100 and "
      "below) not to. If 1 means attend, pass mask.bool(); scores to add go in attention's bias";
  const at::Tensor attends = mask == 0;
  const at::Tensor is_mask = (attends | (mask <= -100)).all();
  if (is_plain(is_mask)) {
    TORCH_CHECK(is_mask.item<bool>(), kMessage);
  } else {
    at::_assert_async(is_mask, kMessage);
  }
  return CSR::from_dense(attends).pattern();
}

Pattern operator|(const Pattern& a, const Pattern& b) {
  const Shape shape = joint_shape("|", a.sym_shape(), b.sym_shape());
  const Pattern first = as_mask(a, shape);
  return union_of("|", first, as_mask(b, shape)).pattern.value_or(first);
}

Pattern operator&(const Pattern& a, const Pattern& b) {
  const Shape shape = joint_shape("&", a.sym_shape(), b.sym_shape());
  return intersection_of("&", as_mask(a, shape), as_mask(b, shape)).pattern;
}

Pattern operator&(const Pattern& a, const Band& b) {
  const Shape shape = joint_shape("&", a.sym_shape(), b.sym_shape());
  check_same_device({"&", "the second pattern"}, b.ranges(), a.stored_col());
  const Pattern whole = as_mask(a, shape);
  const at::Tensor ranges = gather_entries(
      whole, b.ranges().expand_symint(concat(dense_rows(whole, Axis::Rows), {2})), Axis::Rows);
  const at::Tensor& col = whole.stored_col();
  const at::Tensor is_inside = (col >= ranges.select(1, 0)) & (col < ranges.select(1, 1));
  return some_entries(whole, is_inside.nonzero().squeeze(1));
}

Band operator&(const Band& a, const Band& b) {
  joint_shape("&", a.sym_shape(), b.sym_shape());
  check_same_device({"&", "the second pattern"}, b.ranges(), a.ranges());
  return Band(at::stack({at::maximum(a.ranges().select(-1, 0), b.ranges().select(-1, 0)),
                         at::minimum(a.ranges().select(-1, 1), b.ranges().select(-1, 1))},
                        -1));
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_sized_by_data_op<band_op, band_kernel>(library, "(Tensor ranges) -> (Tensor, Tensor)");
}

}  // namespace sparseloom
