// Torch's layout for attention. The examples that share a pattern are just more heads.
#include <ATen/ExpandUtils.h>
#include <sparseloom/masks.h>
#include <sparseloom/ops.h>

#include "csrc/sparse/operands.h"

namespace sparseloom {
namespace {

constexpr std::string_view kScaledDotProduct = "scaled_dot_product_attention";

c10::SymIntArrayRef leading_sizes(const at::Tensor& operand) {
  return operand.sym_sizes().slice(0, operand.dim() - 2);
}

/// Repeats each head for the heads of the query that share it.
at::Tensor for_each_query_head(std::string_view name, const at::Tensor& operand,
                               const at::Tensor& query) {
  TORCH_CHECK(query.dim() > 2 && operand.dim() > 2, kScaledDotProduct,
              ": enable_gqa needs a dimension of heads");
  const c10::SymInt heads = operand.sym_size(-3);
  TORCH_CHECK(heads > 0 && query.sym_size(-3) % heads == 0, kScaledDotProduct, ": the heads of ",
              name, " must divide the query's ", query.sym_size(-3), ", but are ", heads);
  return operand.repeat_interleave_symint(query.sym_size(-3) / heads, -3);
}

}  // namespace

at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, const Pattern& given,
                                        double dropout_p, std::optional<double> scale,
                                        bool enable_gqa) {
  TORCH_CHECK(std::min({query.dim(), key.dim(), value.dim()}) >= std::ssize(given.sym_shape()),
              kScaledDotProduct, ": query, key and value must be [batch, heads, length, dim], but ",
              "have shapes ", query.sym_sizes(), ", ", key.sym_sizes(), " and ", value.sym_sizes());
  const at::Tensor k = enable_gqa ? for_each_query_head("key", key, query) : key;
  const at::Tensor v = enable_gqa ? for_each_query_head("value", value, query) : value;
  TORCH_CHECK(k.dim() < 4 || query.dim() < 4 || k.sym_size(-3) == query.sym_size(-3) ||
                  k.sym_size(-3) == 1 || query.sym_size(-3) == 1,
              kScaledDotProduct, ": key must have the query's ", query.sym_size(-3),
              " heads, but has ", k.sym_size(-3), "; for grouped queries, pass enable_gqa=True");
  const auto leading = at::infer_size_symdimvector(
      at::infer_size_symdimvector(leading_sizes(query), leading_sizes(k)), leading_sizes(v));

  const bool is_shared = given.is_batched() && given.sym_batch() == 1 && leading[0] != 1;
  const Pattern pattern = is_shared ? Pattern::from_stored(given.stored_crow(), given.stored_col(),
                                                           given.sym_shape().slice(1))
                                    : given;
  const Shape lengths{query.sym_size(-2), k.sym_size(-2)};
  check_sizes({kScaledDotProduct, "the pattern"}, "the shape of the scores,", pattern.sym_shape(),
              pattern.is_batched() ? concat(leading[0], lengths) : lengths);
  const int64_t rows_at = pattern.is_batched() ? 1 : 0;
  const auto by_rows = [&](const at::Tensor& operand) {
    return operand.expand_symint(concat(leading, operand.sym_sizes().slice(operand.dim() - 2)))
        .movedim(-2, rows_at)
        .contiguous();
  };
  return attention(by_rows(query), by_rows(k), by_rows(v), pattern, scale, std::nullopt, dropout_p)
      .movedim(rows_at, -2);
}

}  // namespace sparseloom
