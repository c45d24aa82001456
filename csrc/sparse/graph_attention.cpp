#include <ATen/Parallel.h>
#include <sparseloom/graph.h>
#include <sparseloom/ops.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/graph_attention_kernel.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/scatter_kernel.h"

namespace sparseloom {
namespace {

/// `u`, `v`, and a bias that may be undefined.
using ScoreTerms = variable_list;

at::Tensor weights_by_ops(const Pattern& pattern, const ScoreTerms& terms, double slope) {
  const at::Tensor ends = edge_scores(pattern, terms[0], terms[1]).values();
  at::Tensor scores = terms[2].defined() ? ends + terms[2] : ends;
  // Autograd can follow the change in place only if it keeps the signs.
  scores = slope > 0 ? at::leaky_relu_(scores, slope) : at::leaky_relu(scores, slope);
  return softmax(CSR(pattern, scores)).values();
}

/// The ops take all else: other devices, transforms, broadcasts and mistakes.
bool suits_one_kernel(const Pattern& pattern, const ScoreTerms& terms) {
  const at::Tensor& u = terms[0];
  if (!is_plain(pattern) || !pattern.device().is_cpu() || pattern.is_batched() || u.dim() != 2 ||
      (u.scalar_type() != at::kFloat && u.scalar_type() != at::kDouble)) {
    return false;
  }
  const auto fits = [&](const at::Tensor& term, int64_t rows) {
    return is_readable(term) && term.is_cpu() && !needs_composed(term) &&
           term.dtype() == u.dtype() && term.sizes().equals({rows, u.size(1)});
  };
  return fits(u, pattern.shape()[0]) && fits(terms[1], pattern.shape()[1]) &&
         (!terms[2].defined() || fits(terms[2], pattern.nnz())) && u.numel() > 0 &&
         is_scatter_faster(view_of(pattern), u.size(1) * u.element_size(), at::get_num_threads());
}

/// Makes the terms contiguous.
GraphScores scores_of(const Pattern& pattern, ScoreTerms& terms, double slope) {
  for (at::Tensor& term : terms) {
    term = term.defined() ? term.contiguous() : term;
  }
  return {view_of(pattern),   terms[0].size(1),   dtype_of(terms[0]), slope,
          input_of(terms[0]), input_of(terms[1]), input_of(terms[2])};
}

struct GraphAttentionFunction : torch::autograd::Function<GraphAttentionFunction> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern, const at::Tensor& u,
                            const at::Tensor& v, const std::optional<at::Tensor>& bias,
                            double slope) {
    ScoreTerms terms{u, v, bias.value_or(at::Tensor())};
    at::Tensor weights = empty_output({pattern.nnz(), u.size(1)}, u.options());
    save_pattern(ctx, pattern);
    ctx->saved_data["slope"] = slope;
    ctx->save_for_backward({u, v, terms[2], weights});
    launch_on_cpu(GraphAttentionArgs{scores_of(pattern, terms, slope), output_of(weights)});
    return weights;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    ScoreTerms terms = ctx->get_saved_variables();
    const at::Tensor weights = terms.back();
    terms.pop_back();
    const Pattern pattern = saved_pattern(ctx);
    const double slope = ctx->saved_data["slope"].toDouble();
    variable_list found;
    if (needs_composed_backward(grads[0]) || !is_readable(grads[0])) {
      found = differentiate(terms, grads[0], [&](const ScoreTerms& inputs) {
        return weights_by_ops(pattern, inputs, slope);
      });
    } else {
      for (const at::Tensor& term : terms) {
        found.push_back(term.defined() ? empty_output(term.sizes(), term.options()) : term);
      }
      launch_on_cpu(GraphAttentionBackwardArgs{scores_of(pattern, terms, slope), input_of(weights),
                                               input_of(grads[0].contiguous()), output_of(found[0]),
                                               output_of(found[1]), output_of(found[2])});
    }
    return {{}, found[0], found[1], found[2], {}};
  }
};

}  // namespace

CSR graph_attention_weights(const Pattern& pattern, const at::Tensor& target_scores,
                            const at::Tensor& source_scores, double negative_slope,
                            const std::optional<at::Tensor>& bias) {
  const ScoreTerms terms{target_scores, source_scores, bias.value_or(at::Tensor())};
  if (!suits_one_kernel(pattern, terms)) {
    return {pattern, weights_by_ops(pattern, terms, negative_slope)};
  }
  return {pattern,
          GraphAttentionFunction::apply(checked("graph_attention_weights", pattern), target_scores,
                                        source_scores, bias, negative_slope)};
}

}  // namespace sparseloom
