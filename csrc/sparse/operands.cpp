#include "csrc/sparse/operands.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <c10/util/safe_numerics.h>

#include "csrc/core/launch.h"

namespace sparseloom {
namespace {

void check_numbers(const Subject& subject, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), subject,
              " must be a dense tensor, but has layout ", tensor.layout());
  constexpr std::array kSupported{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kByte,
                                  at::kChar,  at::kShort,  at::kInt,      at::kLong};
  TORCH_CHECK(std::ranges::count(kSupported, tensor.scalar_type()) == 1, subject,
              " must have a floating or integer dtype, but has ", tensor.dtype());
}

bool autocasts(const at::Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble &&
         at::autocast::is_autocast_enabled(tensor.device().type());
}

}  // namespace

void check_crow(const Subject& subject, const at::Tensor& crow, c10::SymIntArrayRef shape) {
  TORCH_CHECK(shape.size() == 2 || shape.size() == 3, subject.op,
              ": shape must be (M, N) or (B, M, N), but is ", shape);
  for (const c10::SymInt& size : shape) {
    TORCH_SYM_CHECK(size.sym_ge(0), subject.op, ": shape must not be negative, but is ", shape);
  }
  check_index_vector(subject, crow);
  if (const auto sizes = c10::asIntArrayRefSlowOpt(shape); sizes && shape.size() == 3) {
    int64_t flat_rows = 0;
    TORCH_CHECK(!c10::mul_overflows((*sizes)[0], (*sizes)[1], &flat_rows), subject.op, ": shape ",
                shape, " has more than 2^63 rows");
  }
  const c10::SymInt rows = shape.size() == 3 ? shape[0] * shape[1] : shape[0];
  TORCH_SYM_CHECK((crow.sym_size(0) - 1).sym_eq(rows), subject, " must have one more element than ",
                  "the ", rows, " rows of shape ", shape, ", but has ", crow.sym_size(0));
}

void check_crow_and_col(std::string_view op, const std::string& prefix, const at::Tensor& crow,
                        const at::Tensor& col, c10::SymIntArrayRef shape) {
  const std::string crow_name = prefix + "crow";
  const std::string col_name = prefix + "col";
  check_crow({op, crow_name}, crow, shape);
  check_index_vector({op, col_name}, col);
  check_like({op, col_name}, col, crow_name, crow);
}

void check_values(const Subject& subject, const at::Tensor& values, const at::Tensor& indices) {
  check_numbers(subject, values);
  TORCH_CHECK(values.dim() >= 1, subject, " must have shape [nnz, *heads], but is a scalar");
  check_same_device(subject, values, indices);
}

void check_values(const Subject& subject, const at::Tensor& values, const Pattern& pattern) {
  check_values(subject, values, pattern.stored_col());
  TORCH_SYM_CHECK(values.sym_size(0).sym_eq(pattern.sym_nnz()), subject, " must have a row for ",
                  "each of the ", pattern.sym_nnz(), " entries, but has shape ",
                  values.sym_sizes());
}

void check_dense(const Subject& subject, const at::Tensor& dense, const Pattern& pattern, Axis axis,
                 int64_t trailing) {
  check_numbers(subject, dense);
  check_same_device(subject, dense, pattern.stored_col());
  const Shape rows = dense_rows(pattern, axis);
  TORCH_CHECK(dense.dim() >= std::ssize(rows) + trailing, subject, " must have shape [",
              c10::Join(", ", rows), trailing > 0 ? ", heads?, dim]" : ", heads?]", ", but has ",
              dense.sym_sizes());
  check_sizes(subject, "leading sizes", dense.sym_sizes().slice(0, rows.size()), rows);
}

void check_floating(const Subject& subject, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_floating_point(), subject, " must have a floating dtype, but has ",
              tensor.dtype());
}

void check_same_device(const Subject& subject, const at::Tensor& tensor, const at::Tensor& other) {
  TORCH_CHECK(tensor.device() == other.device(), subject, " must be on ", other.device(),
              " with the other operands, but is on ", tensor.device());
}

void check_like(const Subject& subject, const at::Tensor& tensor, std::string_view other_name,
                const at::Tensor& other) {
  TORCH_CHECK(tensor.dtype() == other.dtype(), subject, " must have the dtype of ", other_name,
              ", ", other.dtype(), ", but has ", tensor.dtype());
  check_same_device(subject, tensor, other);
}

void check_sizes(const Subject& subject, std::string_view what, c10::SymIntArrayRef found,
                 c10::SymIntArrayRef expected) {
  const auto message = [&] {
    return c10::str(subject, " must have ", what, " ", expected, ", but has ", found);
  };
  TORCH_CHECK(found.size() == expected.size(), message());
  for (size_t i = 0; i < found.size(); ++i) {
    TORCH_SYM_CHECK(found[i].sym_eq(expected[i]), message());
  }
}

int64_t wrap_dim(std::string_view op, int64_t dim, int64_t rank) {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, op, ": dim must be in [", -rank, ", ", rank - 1,
                    "], but is ", dim);
  return dim < 0 ? dim + rank : dim;
}

Shape concat(c10::SymIntArrayRef front, c10::SymIntArrayRef back) {
  Shape sizes(front.begin(), front.end());
  sizes.append(back.begin(), back.end());
  return sizes;
}

Shape dense_rows(const Pattern& pattern, Axis axis) {
  const c10::SymIntArrayRef shape = pattern.sym_shape();
  return concat(shape.slice(0, shape.size() - 2),
                axis == Axis::Rows ? pattern.sym_rows() : pattern.sym_columns());
}

c10::SymIntArrayRef heads_of(const at::Tensor& dense, const Pattern& pattern) {
  const size_t rank = pattern.sym_shape().size();
  return dense.sym_sizes().slice(rank - 1, dense.dim() - rank);
}

int64_t product(c10::SymIntArrayRef sizes) {
  return c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(sizes));
}

at::Tensor over_heads(const at::Tensor& tensor, int64_t rank) {
  return tensor.dim() < rank ? over_heads(tensor.unsqueeze(-1), rank) : tensor;
}

at::Tensor with_heads(const at::Tensor& tensor, int64_t at, c10::SymIntArrayRef heads) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  at::Tensor padded = tensor;
  for (size_t i = 0; i < heads.size(); ++i) {
    padded = padded.unsqueeze(at);
  }
  return padded.expand_symint(concat(concat(sizes.slice(0, at), heads), sizes.slice(at)));
}

void broadcast_heads(at::Tensor& a, at::Tensor& b, int64_t at, int64_t trailing) {
  at::Tensor& fewer = a.dim() < b.dim() ? a : b;
  const at::Tensor& more = a.dim() < b.dim() ? b : a;
  if (fewer.dim() == at + trailing && more.dim() > fewer.dim()) {
    fewer = with_heads(fewer, at, more.sym_sizes().slice(at, more.dim() - fewer.dim()));
  }
}

at::Tensor empty_result(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
  return options.device().is_meta() ? at::empty_symint(sizes, options)
                                    : empty_output(C10_AS_INTARRAYREF_SLOW(sizes), options);
}

at::Tensor to_math(const at::Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

at::Tensor autocast_product(const at::Tensor& tensor) {
  return autocasts(tensor) ? tensor.to(at::autocast::get_autocast_dtype(tensor.device().type()))
                           : tensor;
}

void autocast_widest(at::Tensor& a, at::Tensor& b) {
  if (autocasts(a) && autocasts(b)) {
    const at::ScalarType widest = at::promote_types(a.scalar_type(), b.scalar_type());
    a = a.to(widest);
    b = b.to(widest);
  }
}

}  // namespace sparseloom
