#include "csrc/sparse/coalesce.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/safe_numerics.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/coalesce_kernel.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/sum.h"

namespace sparseloom {
namespace {

/// Checked and contiguous, with the matrices of a batch stacked.
struct Coordinates {
  at::Tensor rows;
  at::Tensor col;
  int64_t row_count;
  int64_t columns;
  at::ScalarType index_type;  // of the pattern
};

struct Coalesced {
  at::Tensor crow;
  at::Tensor col;
  at::Tensor order;          // which sorts the coordinates
  at::Tensor starts;         // of each distinct one in that order; undefined if none were merged
  bool has_repeats = false;  // among the coordinates
};

Coordinates flat_coordinates(const Subject& subject, const at::Tensor& indices,
                             at::IntArrayRef shape) {
  const bool is_batched = shape.size() == 3;
  int64_t row_count = shape[0];
  TORCH_CHECK(*std::ranges::min_element(shape) >= 0 &&
                  !(is_batched && c10::mul_overflows(shape[0], shape[1], &row_count)) &&
                  row_count <= kMaxRows,
              subject.op, ": shape must not be negative or have over 2^40 rows, but is ", shape);
  std::vector<at::Tensor> lists = indices.unbind();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    lists[dim] = lists[dim].contiguous();
    check_indices(subject, lists[dim], shape[dim]);
  }
  check(indices.device());
  return {is_batched ? lists[1].add(lists[0].to(at::kLong), shape[1]) : lists[0], lists.back(),
          row_count, shape.back(), indices.size(1) > INT32_MAX ? at::kLong : indices.scalar_type()};
}

Coalesced sort_on_cpu(const Coordinates& given, SortLayout layout, Duplicates duplicates) {
  const int64_t entries = given.col.numel();
  const at::Tensor crow = empty_output({given.row_count + 1}, given.index_type);
  const at::Tensor col = empty_output({entries}, given.index_type);
  const at::Tensor order = empty_output({entries}, at::kLong);
  const at::Tensor starts =
      duplicates == Duplicates::Sum ? empty_output({entries + 1}, at::kLong) : at::Tensor();
  int64_t nnz = 0;
  bool has_repeats = false;
  launch_on_cpu(CoalesceArgs{.entry_rows = indices_of(given.rows),
                             .entry_columns = indices_of(given.col),
                             .entries = entries,
                             .rows = given.row_count,
                             .layout = layout,
                             .crow = mutable_indices_of(crow),
                             .col = mutable_indices_of(col),
                             .order = order.mutable_data_ptr<int64_t>(),
                             .starts = static_cast<int64_t*>(output_of(starts)),
                             .nnz = &nnz,
                             .has_repeats = &has_repeats,
                             .threads = at::get_num_threads()});
  if (nnz == entries) {
    return {crow, col, order, {}, has_repeats};
  }
  // A copy, so that the pattern does not keep the room of the duplicates.
  return {crow, empty_output({nnz}, col.options()).copy_(col.narrow(0, 0, nnz)), order,
          starts.narrow(0, 0, nnz + 1), has_repeats};
}

at::Tensor row_major_order(const Coordinates& given) {
  int64_t elements = 0;
  if (!c10::mul_overflows(given.row_count, given.columns, &elements)) {
    const at::Tensor keys = given.col.add(given.rows.to(at::kLong), given.columns);
    const bool is_sorted = (keys.slice(0, 1) >= keys.slice(0, 0, -1)).all().item<bool>();
    return is_sorted ? at::arange(keys.numel(), keys.options()) : keys.argsort(/*stable=*/true);
  }
  const at::Tensor by_column = given.col.argsort(/*stable=*/true);
  return permute(by_column, permute(given.rows, by_column).argsort(/*stable=*/true));
}

Coalesced sort_by_torch(const Coordinates& given, Duplicates duplicates) {
  const at::Tensor order = row_major_order(given);
  at::Tensor rows = permute(given.rows, order);
  at::Tensor col = permute(given.col, order);
  const auto changes = [](const at::Tensor& list) {
    return list.slice(0, 1) != list.slice(0, 0, -1);
  };
  const at::Tensor is_boundary = at::ones(order.numel() + 1, col.options().dtype(at::kBool));
  is_boundary.slice(0, 1, order.numel()).copy_(changes(rows) | changes(col));
  at::Tensor starts;
  const bool has_repeats = !is_boundary.all().item<bool>();
  if (has_repeats && duplicates == Duplicates::Sum) {
    starts = is_boundary.nonzero().flatten();
    rows = rows.index_select(0, starts.slice(0, 0, -1));
    col = col.index_select(0, starts.slice(0, 0, -1));
  }
  const bool is_narrow = given.index_type == at::kInt;
  return {at::_convert_indices_from_coo_to_csr(rows, given.row_count, is_narrow),
          col.to(given.index_type), order, starts, has_repeats};
}

Coalesced sort_coordinates(const Subject& subject, const at::Tensor& indices,
                           c10::SymIntArrayRef shape, Duplicates duplicates) {
  const Coordinates given = flat_coordinates(subject, indices, C10_AS_INTARRAYREF_SLOW(shape));
  const auto layout = SortLayout::of(given.col.numel(), given.row_count, given.columns);
  return indices.is_cpu() && layout ? sort_on_cpu(given, *layout, duplicates)
                                    : sort_by_torch(given, duplicates);
}

/// The tensors of `Coalesced`, all defined.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> coalesce_kernel(
    const at::Tensor& indices, c10::SymIntArrayRef shape, std::string_view op,
    std::string_view argument) {
  check_coordinates({op, argument}, indices, shape.size());
  const auto [crow, col, order, starts, has_repeats] =
      sort_coordinates({op, argument}, indices, shape, Duplicates::Sum);
  return {crow, col, order,
          starts.defined() ? starts : at::arange(order.numel() + 1, order.options())};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> sort_entries_kernel(const at::Tensor& indices,
                                                                   c10::SymIntArrayRef shape,
                                                                   std::string_view op,
                                                                   std::string_view argument) {
  check_coordinates({op, argument}, indices, shape.size());
  if (indices.is_meta()) {
    const c10::SymInt rows = shape.size() == 3 ? shape[0] * shape[1] : shape[0];
    return {indices.new_empty_symint({rows + 1}), indices.new_empty_symint({indices.sym_size(1)}),
            indices.new_empty_symint({indices.sym_size(1)}, at::kLong)};
  }
  const Coalesced sorted = sort_coordinates({op, argument}, indices, shape, Duplicates::Keep);
  return {sorted.crow, sorted.col, sorted.order};
}

const Op<decltype(coalesce_kernel)> coalesce_op("sparseloom::_coalesce");
const Op<decltype(sort_entries_kernel)> sort_entries_op("sparseloom::_sort_entries");

at::Tensor own_coordinates(const Pattern& pattern) {
  return pattern.is_batched() ? pattern.indices()
                              : pattern.indices().to(pattern.stored_col().dtype());
}

}  // namespace

void check_coordinates(const Subject& subject, const at::Tensor& indices, size_t rank) {
  TORCH_CHECK(rank == 2 || rank == 3, subject.op, ": shape must be (M, N) or (B, M, N), but has ",
              rank, " dimensions");
  TORCH_CHECK(indices.dim() == 2 && indices.sym_size(0) == static_cast<int64_t>(rank), subject,
              " must have shape [", rank, ", nnz], but has ", indices.sym_sizes());
  check_index_vector(subject, indices[0]);
}

CSR coalesce(const Subject& indices_subject, const at::Tensor& indices,
             const Subject& values_subject, const at::Tensor& values, c10::SymIntArrayRef shape) {
  check_coordinates(indices_subject, indices, shape.size());
  check_values(values_subject, values, indices);
  check_sizes(values_subject, "length", values.sym_sizes().slice(0, 1), indices.sym_size(1));
  // Without the dispatcher, `starts` need not be made if there are no duplicates.
  const auto [crow, col, order, starts, has_repeats] =
      is_readable(indices) ? sort_coordinates(indices_subject, indices, shape, Duplicates::Sum)
                           : std::make_from_tuple<Coalesced>(coalesce_op(
                                 indices, shape, indices_subject.op, indices_subject.argument));
  at::Tensor entries = permute(values, order);
  if (starts.defined()) {
    // Row i of this matrix lists the inputs that make up entry i.
    const Pattern duplicates =
        Pattern::from_stored(starts, order, {col.sym_size(0), order.sym_size(0)});
    entries = sum_for_each(duplicates, entries, Axis::Rows);
  }
  return {is_plain(crow) ? PatternCache::adopt(crow, col, shape)
                         : Pattern::from_stored(crow, col, shape),
          entries};
}

Sorted sort_entries(const Subject& subject, const at::Tensor& indices, c10::SymIntArrayRef shape) {
  check_coordinates(subject, indices, shape.size());
  if (!is_readable(indices)) {
    const auto [crow, col, order] = sort_entries_op(indices, shape, subject.op, subject.argument);
    return {Pattern::from_stored(crow, col, shape), order};
  }
  const Coalesced sorted = sort_coordinates(subject, indices, shape, Duplicates::Keep);
  const c10::InferenceMode normal_tensors(false);  // Training may follow, and save the order.
  return {PatternCache::adopt(sorted.crow, sorted.col, shape, sorted.has_repeats),
          sorted.order.is_inference() ? sorted.order.clone() : sorted.order};
}

Pattern some_entries(const Pattern& pattern, const at::Tensor& positions) {
  return sort_entries({"Pattern", "col"}, own_coordinates(pattern).index_select(1, positions),
                      pattern.sym_shape())
      .pattern;
}

CSR sum_repeats(const CSR& a) {
  const Subject subject{"coalesce", "A"};
  const Pattern& pattern = a.pattern();
  PatternCache* cache = is_plain(pattern) ? PatternCache::of(pattern) : nullptr;
  if (cache == nullptr) {
    return coalesce(subject, own_coordinates(pattern), subject, a.values(), pattern.sym_shape());
  }
  if (!cache->has_repeats()) {
    return a;
  }
  const Distinct distinct = cache->distinct([&] {
    const auto [crow, col, order, starts, has_repeats] =
        sort_coordinates(subject, own_coordinates(pattern), pattern.sym_shape(), Duplicates::Sum);
    return Distinct{PatternCache::adopt(crow, col, pattern.sym_shape()),
                    PatternCache::adopt(starts, order, {col.sym_size(0), order.sym_size(0)})};
  });
  return {distinct.pattern, sum_for_each(distinct.members, a.values(), Axis::Rows)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<sort_entries_op, sort_entries_kernel>(
      library,
      "(Tensor indices, SymInt[] shape, str op, str argument) -> (Tensor, Tensor, Tensor)");
  define_sized_by_data_op<coalesce_op, coalesce_kernel>(
      library,
      "(Tensor indices, SymInt[] shape, str op, str argument) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
