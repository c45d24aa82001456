#include <c10/util/safe_numerics.h>
#include <sparseloom/core/op.h>
#include <sparseloom/sparse/csr.h>
#include <sparseloom/sparse/entries.h>
#include <sparseloom/sparse/pattern_cache.h>
#include <sparseloom/sparse/permute.h>
#include <sparseloom/sparse/sum.h>

namespace sparseloom {
namespace {

void check_coordinates(const Subject& subject, const at::Tensor& indices, size_t rank) {
  TORCH_CHECK(rank == 2 || rank == 3, subject.op, ": shape must be (M, N) or (B, M, N), but has ",
              rank, " dimensions");
  TORCH_CHECK(indices.dim() == 2 && indices.sym_size(0) == static_cast<int64_t>(rank), subject,
              " must have shape [", rank, ", nnz], but has ", indices.sym_sizes());
  check_index_vector(subject, indices[0]);
}

bool is_sorted(const at::Tensor& numbers) {
  return (numbers.slice(0, 1) >= numbers.slice(0, 0, -1)).all().item<bool>();
}

/// The stable order of row-major coordinates, or nothing if they are in it.
std::optional<at::Tensor> sorted_order(const at::Tensor& rows, const at::Tensor& col,
                                       int64_t row_count, int64_t columns) {
  // A graph's edges often come by source, and then need only a counting sort by target.
  if (row_count <= col.numel() && is_sorted(col)) {
    return std::get<1>(sort_into_groups(rows.contiguous(), row_count));
  }
  int64_t elements = 0;
  if (c10::mul_overflows(row_count, columns, &elements)) {
    const at::Tensor by_column = col.argsort(/*stable=*/true);
    return permute(by_column, permute(rows, by_column).argsort(/*stable=*/true));
  }
  const at::Tensor keys = col.add(rows, columns);
  return is_sorted(keys) ? std::nullopt : std::optional(keys.argsort(/*stable=*/true));
}

/// Sorts coordinates and merges duplicates. Returns crow and col, then the sorting order and the
/// offsets at which each distinct coordinate starts in that order.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> coalesce_kernel(
    const at::Tensor& indices, c10::SymIntArrayRef sym_shape, std::string_view op,
    std::string_view argument) {
  check_coordinates({op, argument}, indices, sym_shape.size());
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(sym_shape);
  const bool is_batched = shape.size() == 3;
  int64_t row_count = shape[0];
  TORCH_CHECK(*std::ranges::min_element(shape) >= 0 &&
                  !(is_batched && c10::mul_overflows(shape[0], shape[1], &row_count)) &&
                  row_count <= kMaxRows,
              op, ": shape must not be negative or have over 2^40 rows, but is ", shape);
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    check_indices({op, argument}, indices[dim].contiguous(), shape[dim]);
  }
  check(indices.device());

  const at::Tensor wide = indices.to(at::kLong);
  at::Tensor rows = is_batched ? wide[1].add(wide[0], shape[1]) : wide[0];
  at::Tensor col = wide[-1];
  const std::optional<at::Tensor> order = sorted_order(rows, col, row_count, shape.back());
  if (order) {
    rows = permute(rows, *order);
    col = permute(col, *order);
  }

  const int64_t count = col.numel();
  const auto changes = [](const at::Tensor& list) {
    return list.slice(0, 1) != list.slice(0, 0, -1);
  };
  const at::Tensor is_boundary = at::ones(count + 1, col.options().dtype(at::kBool));
  is_boundary.slice(0, 1, count).copy_(changes(rows) | changes(col));
  const bool has_duplicates = !is_boundary.all().item<bool>();
  const at::Tensor starts =
      has_duplicates ? is_boundary.nonzero().flatten() : at::arange(count + 1, col.options());
  if (has_duplicates) {
    rows = rows.index_select(0, starts.slice(0, 0, -1));
    col = col.index_select(0, starts.slice(0, 0, -1));
  }
  const bool narrow = indices.scalar_type() == at::kInt && count <= INT32_MAX;
  const at::Tensor crow =
      at::_convert_indices_from_coo_to_csr(rows.contiguous(), row_count, narrow);
  // The columns may still be the caller's own.
  return {
      crow,
      col.to(crow.dtype(), /*non_blocking=*/false, /*copy=*/!order, at::MemoryFormat::Contiguous),
      order ? *order : at::arange(count, col.options()), starts};
}

const Op<decltype(coalesce_kernel)> coalesce_op("sparseloom::_coalesce");

CSR coalesce(const Subject& indices_subject, const at::Tensor& indices,
             const Subject& values_subject, const at::Tensor& values, c10::SymIntArrayRef shape) {
  check_coordinates(indices_subject, indices, shape.size());
  check_values(values_subject, values, indices);
  check_sizes(values_subject, "length", values.sym_sizes().slice(0, 1), indices.sym_size(1));
  const auto [crow, col, order, starts] =
      coalesce_op(indices, shape, indices_subject.op, indices_subject.argument);
  at::Tensor entries = permute(values, order);
  if (!is_plain(crow) || col.numel() < order.numel()) {
    // Row i of this matrix lists the inputs that make up entry i.
    const Pattern duplicates =
        Pattern::from_stored(starts, order, {col.sym_size(0), order.sym_size(0)});
    entries = sum_for_each(duplicates, entries, Axis::Rows);
  }
  return {is_plain(crow) ? PatternCache::adopt(crow, col, shape)
                         : Pattern::from_stored(crow, col, shape),
          entries};
}

}  // namespace

CSR::CSR(Pattern pattern, at::Tensor values)
    : pattern_(std::move(pattern)), values_(std::move(values)) {
  check_values({"CSR", "values"}, values_, pattern_);
}

CSR::CSR(const at::Tensor& crow, const at::Tensor& col, at::Tensor values, at::IntArrayRef shape)
    : CSR(Pattern(crow, col, shape), std::move(values)) {}

CSR CSR::from_coo(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef shape) {
  return from_coo_symint(indices, values, c10::fromIntArrayRefSlow(shape));
}

CSR CSR::from_coo_symint(const at::Tensor& indices, const at::Tensor& values,
                         c10::SymIntArrayRef shape) {
  return coalesce({"from_coo", "indices"}, indices, {"from_coo", "values"}, values, shape);
}

CSR CSR::from_edge_index(const at::Tensor& edge_index, const c10::SymInt& num_nodes,
                         const std::optional<at::Tensor>& weights) {
  const Subject subject{"from_edge_index", "edge_index"};
  check_coordinates(subject, edge_index, 2);
  const at::Tensor values =
      weights ? *weights : at::ones_symint({edge_index.sym_size(1)}, edge_index.device());
  return coalesce(subject, edge_index.flip(0), {subject.op, "weights"}, values,
                  {num_nodes, num_nodes});
}

CSR CSR::from_dense(const at::Tensor& dense) {
  TORCH_CHECK(dense.layout() == at::kStrided && (dense.dim() == 2 || dense.dim() == 3),
              "from_dense: the tensor must be dense, of shape (M, N) or (B, M, N), but is ",
              dense.layout(), " of shape ", dense.sym_sizes());
  const at::Tensor indices = dense.detach().nonzero().t();
  const Subject subject{"from_dense", "the tensor"};
  const at::Tensor values = dense.index(as_index_list(indices));
  return coalesce(subject, indices, subject,
                  values.scalar_type() == at::kBool ? values.to(c10::get_default_dtype()) : values,
                  dense.sym_sizes());
}

CSR CSR::eye(int64_t n, const at::TensorOptions& options) {
  TORCH_CHECK(n >= 0, "eye: n must not be negative, but is ", n);
  const at::Tensor crow = at::arange(n + 1, options.dtype(at::kLong).requires_grad(false));
  return {crow, crow.slice(0, 0, n), at::ones(n, options), {n, n}};
}

CSR CSR::transpose() const {
  const auto [pattern, order] = transposed(pattern_);
  return {pattern, permute(values_, order)};
}

at::Tensor CSR::to_dense() const {
  return values_.new_zeros_symint(concat(pattern_.sym_shape(), heads_of(values_)))
      .index_put(as_index_list(indices()), values_);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_sized_by_data_op<coalesce_op, coalesce_kernel>(
      library,
      "(Tensor indices, SymInt[] shape, str op, str argument) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
