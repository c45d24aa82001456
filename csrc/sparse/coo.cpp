#include "csrc/sparse/coo.h"

#include <c10/util/safe_numerics.h>

#include "csrc/core/launch.h"
#include "csrc/core/op.h"
#include "csrc/sparse/mul.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/softmax.h"
#include "csrc/sparse/transpose.h"
#include "csrc/sparse/union.h"

namespace sparseloom {
namespace {

constexpr int64_t kMaxKey = std::numeric_limits<int64_t>::max();

void check_tuples(const Subject& subject, const at::Tensor& indices, c10::SymIntArrayRef shape) {
  const int64_t rank = std::ssize(shape);
  TORCH_CHECK(rank >= 1 && rank <= LinearizeArgs::kMaxRank, subject.op,
              ": the shape must have 1 to ", LinearizeArgs::kMaxRank, " dimensions, but has ",
              rank);
  for (const c10::SymInt& size : shape) {
    TORCH_SYM_CHECK(size.sym_ge(0), subject.op, ": the shape must not be negative, but is ", shape);
  }
  TORCH_CHECK(indices.dim() == 2 && indices.sym_size(1) == rank, subject, " must have shape [nnz, ",
              rank, "], but has ", indices.sym_sizes());
  check_index_vector(subject, indices.select(1, 0));
}

bool fits_in_int64(at::IntArrayRef shape) {
  uint64_t elements = 0;
  return !c10::safe_multiplies_u64(shape, &elements) && elements <= kMaxKey;
}

/// Row-major positions, once the tuples are known to be in range, sorted and unique.
at::Tensor linearize(const Subject& subject, const at::Tensor& indices, at::IntArrayRef shape) {
  const at::Tensor tuples = indices.contiguous();
  at::Tensor keys = empty_output({tuples.size(0)}, tuples.options().dtype(at::kLong));
  raise_faults(keys.device(), subject, [&](Fault* fault) {
    LinearizeArgs args{.indices = indices_of(tuples),
                       .nnz = tuples.size(0),
                       .rank = std::ssize(shape),
                       .out = keys.mutable_data_ptr<int64_t>(),
                       .fault = fault};
    std::ranges::copy(shape, args.sizes);
    launch(keys.device(), args);
  });
  return keys;
}

/// For each tuple, how many distinct ones come before it in row-major order.
at::Tensor rank_tuples(const at::Tensor& tuples) {
  at::Tensor order = at::arange(tuples.size(0), tuples.options().dtype(at::kLong));
  for (int64_t dim = tuples.size(1) - 1; dim >= 0; --dim) {
    order = order.index_select(0, tuples.select(1, dim).index_select(0, order).argsort(true));
  }
  const at::Tensor sorted = tuples.index_select(0, order);
  const at::Tensor ranks = at::zeros_like(order);
  ranks.slice(0, 1).copy_((sorted.slice(0, 1) != sorted.slice(0, 0, -1)).any(1).cumsum(0));
  return unpermute(ranks, order);
}

/// A number for each entry, which it shares with those that differ only in `dim`, and their bound.
std::pair<at::Tensor, int64_t> groups_along(std::string_view op, const Coo& a, int64_t dim) {
  constexpr int64_t kMostGroupsPerEntry = 2;
  const int64_t nnz = a.indices.size(0);
  std::vector<int64_t> sizes = C10_AS_INTARRAYREF_SLOW(a.shape).vec();
  sizes[dim] = 1;
  if (!fits_in_int64(sizes) || c10::multiply_integers(sizes) > kMostGroupsPerEntry * nnz) {
    const at::Tensor others = at::cat({a.indices.slice(1, 0, dim), a.indices.slice(1, dim + 1)}, 1);
    return {rank_tuples(others), nnz};
  }
  const at::Tensor groups = at::zeros({nnz}, a.indices.options());
  for (int64_t other = 0; other < std::ssize(sizes); ++other) {
    if (other != dim) {
      const at::Tensor coordinates = a.indices.select(1, other).contiguous();
      check_indices({op, "the indices of A"}, coordinates, sizes[other]);
      groups.mul_(sizes[other]).add_(coordinates);
    }
  }
  return {groups, c10::multiply_integers(sizes)};
}

/// Numbers that order the tuples of both tensors as the tuples themselves do.
std::tuple<at::Tensor, at::Tensor> coo_keys_kernel(const at::Tensor& a, const at::Tensor& b,
                                                   c10::SymIntArrayRef sym_shape,
                                                   std::string_view op) {
  const Subject a_subject{op, "a_indices"};
  const Subject b_subject{op, "b_indices"};
  check_tuples(a_subject, a, sym_shape);
  check_tuples(b_subject, b, sym_shape);
  check_like(b_subject, b, "a_indices", a);
  if (a.is_meta()) {
    const at::TensorOptions options = a.options().dtype(at::kLong);
    return {empty_result({a.sym_size(0)}, options), empty_result({b.sym_size(0)}, options)};
  }
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(sym_shape);
  if (fits_in_int64(shape)) {
    return {linearize(a_subject, a, shape), linearize(b_subject, b, shape)};
  }
  const at::Tensor ranks = rank_tuples(at::cat({a, b}));
  const auto keys = [&](const Subject& subject, const at::Tensor& tuples, int64_t start) {
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      check_indices(subject, tuples.select(1, dim).contiguous(), shape[dim]);
    }
    return linearize(subject, ranks.narrow(0, start, tuples.size(0)).unsqueeze(1), {kMaxKey});
  };
  return {keys(a_subject, a, 0), keys(b_subject, b, a.size(0))};
}

const Op<decltype(coo_keys_kernel)> coo_keys_op("sparseloom::_coo_keys");

/// Both tensors as matrices of one row, whose columns are their keys.
std::pair<Pattern, Pattern> as_rows(std::string_view op, const Coo& a, const Coo& b) {
  check_sizes({op, "b_shape"}, "the sizes of a_shape,", b.shape, a.shape);
  const auto [a_keys, b_keys] = coo_keys_op(a.indices, b.indices, a.shape, op);
  const auto row = [&](const at::Tensor& keys, const at::Tensor& values, std::string_view name) {
    const at::Tensor crow = at::arange(2, keys.options()) * keys.sym_size(0);
    Pattern pattern = Pattern::from_stored(crow, keys, {1, kMaxKey});
    check_values({op, name}, values, pattern);
    return pattern;
  };
  return {row(a_keys, a.values, "a_values"), row(b_keys, b.values, "b_values")};
}

std::tuple<at::Tensor, at::Tensor> sparse_sparse_maximum(
    const at::Tensor& a_indices, const at::Tensor& a_values, c10::SymIntArrayRef a_shape,
    const at::Tensor& b_indices, const at::Tensor& b_values, c10::SymIntArrayRef b_shape) {
  const Coo result = merge({"sparse_sparse_maximum", MergeOp::Maximum},
                           {a_indices, a_values, Shape(a_shape.begin(), a_shape.end())},
                           {b_indices, b_values, Shape(b_shape.begin(), b_shape.end())});
  return {result.indices, result.values};
}

}  // namespace

Coo merge(const Merge& op, const Coo& a, const Coo& b) {
  const auto [a_row, b_row] = as_rows(op.name, a, b);
  const auto [pattern, plan] = union_of(op.name, a_row, b_row);
  const c10::SymInt nnz = pattern.value_or(a_row).sym_nnz();
  return {merge_indices(plan, nnz, a.indices, b.indices), op.replay(plan, nnz, a.values, b.values),
          a.shape};
}

Coo mul(const Coo& a, const Coo& b) {
  const auto [a_row, b_row] = as_rows("mul", a, b);
  const auto [pattern, a_positions, b_positions] = intersection_of("mul", a_row, b_row);
  return {a.indices.index_select(0, a_positions),
          mul_pairs(a.values, a_positions, b.values, b_positions), a.shape};
}

Coo mul(const Coo& a, const at::Tensor& b) {
  check_values({"mul", "A"}, a.values, a.indices);
  return {a.indices, mul_at(a.values, a.indices.t(), aligned_factor(b, a.shape, a.values)),
          a.shape};
}

Coo softmax(const Coo& a, int64_t dim, bool log) {
  const std::string_view op = log ? "log_softmax" : "softmax";
  const auto [groups, count] = groups_along(op, a, wrap_dim(op, dim, std::ssize(a.shape)));
  const auto [ptr, order] = sort_into_groups(groups, count);
  return {a.indices, unpermute(row_softmax(ptr, permute(a.values, order), log), order), a.shape};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_op<coo_keys_op, coo_keys_kernel>(
      library, "(Tensor a_indices, Tensor b_indices, SymInt[] shape, str op) -> (Tensor, Tensor)");
  define_composite_op(library, "sparse_sparse_maximum",
                      "(Tensor a_indices, Tensor a_values, SymInt[] a_shape, Tensor b_indices, "
                      "Tensor b_values, SymInt[] b_shape) -> (Tensor, Tensor)",
                      sparse_sparse_maximum);
}

}  // namespace sparseloom
