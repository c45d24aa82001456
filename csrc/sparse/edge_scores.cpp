#include "csrc/sparse/edge_scores.h"

#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/edge_scores_kernel.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/sum.h"

namespace sparseloom {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

constexpr std::string_view kEdgeScores = "edge_scores";

/// Returns the heads.
c10::SymIntArrayRef check_edge_scores(const Pattern& pattern, const OptionalTensor& u,
                                      const OptionalTensor& v) {
  TORCH_CHECK(u || v, kEdgeScores, ": u or v must be given");
  const size_t first_head = pattern.sym_shape().size() - 1;
  if (u) {
    check_dense({kEdgeScores, "u"}, *u, pattern, Axis::Rows, /*trailing=*/0);
  }
  if (v) {
    check_dense({kEdgeScores, "v"}, *v, pattern, Axis::Columns, /*trailing=*/0);
  }
  const c10::SymIntArrayRef heads = (u ? *u : *v).sym_sizes().slice(first_head);
  if (u && v) {
    check_like({kEdgeScores, "v"}, *v, "u", *u);
    check_sizes({kEdgeScores, "v"}, "the heads of u,", v->sym_sizes().slice(first_head), heads);
  }
  return heads;
}

at::Tensor edge_scores_kernel(const Pattern& pattern, const OptionalTensor& u,
                              const OptionalTensor& v) {
  const c10::SymIntArrayRef heads = check_edge_scores(pattern, u, v);
  at::Tensor out = empty_result(concat(pattern.sym_nnz(), heads), (u ? *u : *v).options());
  if (!out.is_meta() && out.numel() > 0) {
    launch(out.device(), EdgeScoresArgs{.pattern = view_of(checked(kEdgeScores, pattern)),
                                        .heads = product(heads),
                                        .dtype = dtype_of(out),
                                        .u = u ? input_of(u->contiguous()) : nullptr,
                                        .v = v ? input_of(v->contiguous()) : nullptr,
                                        .out = output_of(out)});
  }
  return out;
}

at::Tensor edge_scores_composed(const Pattern& pattern, const OptionalTensor& u,
                                const OptionalTensor& v) {
  check_edge_scores(pattern, u, v);
  if (u && v) {
    return gather_entries(pattern, *u, Axis::Rows) + gather_entries(pattern, *v, Axis::Columns);
  }
  return u ? gather_entries(pattern, *u, Axis::Rows) : gather_entries(pattern, *v, Axis::Columns);
}

const PatternOp<decltype(edge_scores_kernel)> edge_scores_op("sparseloom::_edge_scores");

struct EdgeScoresFunction : torch::autograd::Function<EdgeScoresFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern, const OptionalTensor& u,
                            const OptionalTensor& v) {
    save_pattern(ctx, pattern);
    ctx->saved_data["for_u"] = u && u->requires_grad();
    ctx->saved_data["for_v"] = v && v->requires_grad();
    return edge_scores_op.below_autograd(pattern, u, v);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto gradient = [&](const char* wanted, Axis axis) {
      return ctx->saved_data[wanted].toBool() ? sum_for_each(saved_pattern(ctx), grads[0], axis)
                                              : at::Tensor();
    };
    return {{}, gradient("for_u", Axis::Rows), gradient("for_v", Axis::Columns)};
  }
};

}  // namespace

at::Tensor spread_to_entries(const Pattern& pattern, const at::Tensor& dense, Axis axis) {
  return axis == Axis::Rows ? edge_scores_op(pattern, dense, std::nullopt)
                            : edge_scores_op(pattern, std::nullopt, dense);
}

CSR edge_scores(const Pattern& pattern, const at::Tensor& u, const at::Tensor& v) {
  at::Tensor for_rows = u;
  at::Tensor for_columns = v;
  broadcast_heads(for_rows, for_columns, std::ssize(pattern.sym_shape()) - 1);
  autocast_widest(for_rows, for_columns);
  return {pattern, edge_scores_op(pattern, for_rows, for_columns)};
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<edge_scores_op, edge_scores_kernel, edge_scores_composed,
                           EdgeScoresFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor? u, Tensor? v) -> Tensor");
}

}  // namespace sparseloom
