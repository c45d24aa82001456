// Checks and shape arithmetic on the operands of sparse ops. Nothing here reads indices, and all
// of it works on symbolic sizes.
#pragma once

#include <sparseloom/pattern.h>

#include "csrc/core/check.h"

namespace sparseloom {

/// The most rows that we allocate offsets for.
constexpr int64_t kMaxRows = int64_t{1} << 40;

/// The two dimensions of a matrix, where an op can work along either.
enum class Axis { Rows, Columns };

/// Requires `shape` to be (M, N) or (B, M, N), and `crow` to have `B * M + 1` offsets.
void check_crow(const Subject& subject, const at::Tensor& crow, c10::SymIntArrayRef shape);
/// Arguments are named `<prefix>crow` and `<prefix>col`.
void check_crow_and_col(std::string_view op, const std::string& prefix, const at::Tensor& crow,
                        const at::Tensor& col, c10::SymIntArrayRef shape);

/// Requires dense `[nnz, *heads]` real numbers on the device of `indices`.
void check_values(const Subject& subject, const at::Tensor& values, const at::Tensor& indices);
void check_values(const Subject& subject, const at::Tensor& values, const Pattern& pattern);

/// Requires `[B?, length of axis, ...]`, with at least `trailing` further dimensions.
void check_dense(const Subject& subject, const at::Tensor& dense, const Pattern& pattern, Axis axis,
                 int64_t trailing);

void check_floating(const Subject& subject, const at::Tensor& tensor);
void check_same_device(const Subject& subject, const at::Tensor& tensor, const at::Tensor& other);
/// Requires the dtype and device of `other`.
void check_like(const Subject& subject, const at::Tensor& tensor, std::string_view other_name,
                const at::Tensor& other);
void check_sizes(const Subject& subject, std::string_view what, c10::SymIntArrayRef found,
                 c10::SymIntArrayRef expected);

/// `dim` as an index into a shape of `rank` dimensions.
int64_t wrap_dim(std::string_view op, int64_t dim, int64_t rank);

Shape concat(c10::SymIntArrayRef front, c10::SymIntArrayRef back);

/// The leading sizes of a dense operand along `axis`: `[B?, length]`.
Shape dense_rows(const Pattern& pattern, Axis axis);

inline c10::SymIntArrayRef heads_of(const at::Tensor& values) {
  return values.sym_sizes().slice(1);
}
/// The heads of `[B?, rows, *heads, dim]`.
c10::SymIntArrayRef heads_of(const at::Tensor& dense, const Pattern& pattern);

int64_t product(c10::SymIntArrayRef sizes);

/// Appends dimensions of size 1 up to `rank`, so that `tensor` broadcasts over heads.
at::Tensor over_heads(const at::Tensor& tensor, int64_t rank);
/// Gives a tensor that has no heads those of its partner, which begin at dimension `at`.
at::Tensor with_heads(const at::Tensor& tensor, int64_t at, c10::SymIntArrayRef heads);
/// Makes two `[rows, *heads]` operands agree, where one has no heads.
void broadcast_heads(at::Tensor& a, at::Tensor& b, int64_t at = 1, int64_t trailing = 0);

/// A kernel's uninitialised result; symbolic on the meta device.
at::Tensor empty_result(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

/// In the type that kernels compute in.
at::Tensor to_math(const at::Tensor& tensor);

/// Under autocast, products run in its lower precision, as torch.mm does.
at::Tensor autocast_product(const at::Tensor& tensor);
/// Under autocast, element-wise ops run in the wider of their operands' types.
void autocast_widest(at::Tensor& a, at::Tensor& b);

}  // namespace sparseloom
