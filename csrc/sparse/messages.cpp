// One op for the aggregate and the scores; see messages_kernel.h.
#include "csrc/sparse/messages.h"

#include <ATen/Parallel.h>

#include "csrc/core/launch.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/messages_kernel.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/permute.h"
#include "csrc/sparse/scatter_kernel.h"

namespace sparseloom {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

/// The operands that have gradients, in the order of the op's arguments. All but `sources` may be
/// undefined.
enum MessageOperand { kWeights, kY, kSources, kTargets, kEdges, kProjection, kMessageOperands };

struct MessageOperands {
  Pattern pattern;
  variable_list tensors;
  at::Tensor edge_rows;
  double slope;
  std::string_view name;

  MessageOperands(Pattern pattern, const OptionalTensor& weights, const OptionalTensor& y,
                  const at::Tensor& sources, const OptionalTensor& targets,
                  const OptionalTensor& edges, const OptionalTensor& projection,
                  const OptionalTensor& edge_rows, double slope)
      : pattern(std::move(pattern)),
        edge_rows(edge_rows.value_or(at::Tensor())),
        slope(slope),
        name(y ? "message_scores" : "aggregate") {
    for (const OptionalTensor& each : {weights, y, {sources}, targets, edges, projection}) {
      tensors.push_back(each.value_or(at::Tensor()));
    }
    check();
  }

  const at::Tensor& operator[](MessageOperand which) const { return tensors[which]; }
  bool has(MessageOperand which) const { return tensors[which].defined(); }

  c10::SymIntArrayRef heads() const { return heads_of(tensors[kSources], pattern); }
  c10::SymIntArrayRef features() const {
    return tensors[kSources].sym_sizes().slice(pattern.sym_shape().size() - 1);
  }
  Shape entry_sizes() const { return concat(pattern.sym_nnz(), heads()); }
  Shape row_sizes() const { return concat(dense_rows(pattern, Axis::Rows), features()); }

  void check() const {
    const at::Tensor& sources = tensors[kSources];
    check_dense({name, "X"}, sources, pattern, Axis::Columns, /*trailing=*/1);
    TORCH_CHECK(sources.scalar_type() == at::kFloat || sources.scalar_type() == at::kDouble, name,
                ": X must have a floating dtype, but has ", sources.dtype());
    const auto expect = [&](MessageOperand which, const char* argument, c10::SymIntArrayRef sizes) {
      if (has(which)) {
        check_like({name, argument}, tensors[which], "X", sources);
        check_sizes({name, argument}, "shape", tensors[which].sym_sizes(), sizes);
      }
    };
    expect(kWeights, "the values of A", entry_sizes());
    expect(kY, "Y", row_sizes());
    expect(kTargets, "targets", row_sizes());
    if (has(kProjection)) {
      TORCH_CHECK(has(kEdges), name, ": a projection needs edges");
      const c10::SymInt edge_dim = tensors[kProjection].sym_size(-1);
      expect(kProjection, "projection", concat(features(), edge_dim));
      expect(kEdges, "edges", {pattern.sym_nnz(), edge_dim});
    } else {
      expect(kEdges, "edges", concat(pattern.sym_nnz(), features()));
    }
    if (edge_rows.defined()) {
      TORCH_CHECK(edge_rows.dim() == 1 && edge_rows.scalar_type() == at::kLong, name,
                  ": edge_rows must be a vector of int64");
      check_values({name, "edge_rows"}, edge_rows, pattern);
    }
  }

  at::Tensor composed(Reduce reduce) const {
    at::Tensor z = gather_entries(pattern, tensors[kSources], Axis::Columns);
    if (has(kTargets)) {
      z = z + gather_entries(pattern, tensors[kTargets], Axis::Rows);
    }
    if (has(kEdges)) {
      const at::Tensor edges =
          edge_rows.defined() ? tensors[kEdges].index_select(0, edge_rows) : tensors[kEdges];
      z = z + (has(kProjection) ? at::tensordot(edges, tensors[kProjection], {-1}, {-1}) : edges);
    }
    at::Tensor messages = at::where(z > 0, z, z * slope);
    if (has(kY)) {
      return (messages * gather_entries(pattern, tensors[kY], Axis::Rows)).sum(-1);
    }
    if (has(kWeights)) {
      messages = messages * tensors[kWeights].unsqueeze(-1);
    }
    return reduce == Reduce::Sum ? scatter_entries(pattern, messages, Axis::Rows)
                                 : extremes_of_rows(pattern, messages, reduce == Reduce::Min);
  }
};

/// Checked and contiguous operands, which it keeps alive.
class MessageKernels {
 public:
  explicit MessageKernels(MessageOperands operands, const at::Tensor& extremes = {})
      : operands_(std::move(operands)), extremes_(extremes) {
    operands_.pattern = checked(operands_.name, operands_.pattern);
    if (operands_.has(kProjection)) {
      operands_.tensors[kProjection] = operands_[kProjection].flatten(0, -2).t();
    }
    if (at::Tensor& y = operands_.tensors[kY]; y.defined()) {
      const at::Tensor rows = y.flatten(0, operands_.pattern.is_batched() ? 1 : 0);
      is_y_shared_ = rows.stride(0) == 0 && !extremes_.defined();
      y = is_y_shared_ ? rows[0] : rows;
    }
    for (at::Tensor& tensor : operands_.tensors) {
      make_contiguous(tensor);
    }
    make_contiguous(extremes_);
    make_contiguous(operands_.edge_rows);
    if (operands_.edge_rows.defined()) {
      check_indices({operands_.name, "edge_rows"}, operands_.edge_rows, operands_.pattern.nnz());
    }
  }

  void sums(const at::Tensor& out) const {
    run(MessageSumsArgs{inputs(), output_of(out), nullptr});
  }
  void scores(const at::Tensor& out) const { run(MessageScoresArgs{inputs(), output_of(out)}); }
  void extremes(bool is_minimum, const at::Tensor& out, const at::Tensor& ties) const {
    run(MessageExtremesArgs{inputs(), is_minimum, output_of(out), output_of(ties)});
  }

  /// Any may be undefined.
  void node_gradients(const at::Tensor& grad_y, const at::Tensor& grad_targets,
                      const at::Tensor& grad_sources) const {
    const MessageSumsArgs rows{grad_y.defined() ? inputs() : inputs_for_gradients(),
                               output_of(grad_y), output_of(grad_targets)};
    if (grad_sources.defined() && grad_sources.is_cpu() && !extremes_.defined() &&
        is_scatter_faster(rows.inputs.walk, rows.inputs.width() * grad_sources.element_size(),
                          at::get_num_threads())) {
      return launch_on_cpu(MessageScatterArgs{rows, output_of(grad_sources)});
    }
    if (grad_y.defined() || grad_targets.defined()) {
      run(rows);
    }
    if (grad_sources.defined()) {
      const Transposed walk = transposed_for_kernel(operands_.pattern);
      MessageInputs along = inputs_for_gradients();
      along.walk = view_of(walk.pattern);
      along.order = indices_of(walk.order);
      run(MessageSumsArgs{along, nullptr, output_of(grad_sources)});
    }
  }

  /// Either may be undefined.
  void edge_gradients(const at::Tensor& grad_edges, const at::Tensor& grad_projection) const {
    const MessageInputs given = inputs_for_gradients();
    const int64_t nnz = given.walk.nnz;
    const at::Tensor& rows = operands_.edge_rows;
    if (!operands_.has(kProjection)) {
      return run(EdgeGradientsArgs{given, 0, nnz, indices_of(rows), output_of(grad_edges)});
    }
    // A few entries at a time: on the CPU, as many as stay in its cache for the products.
    const at::Tensor& edges = operands_[kEdges];
    const int64_t step = ceil_div(edges.is_cpu() ? 1 << 17 : 1 << 24, given.width());
    const at::Tensor buffer = empty_output({std::min(step, nnz), given.width()}, edges.options());
    const at::Tensor total = edges.new_zeros({given.edge_dim, given.width()});
    for (int64_t first = 0; first < nnz; first += step) {
      const int64_t count = std::min(step, nnz - first);
      const at::Tensor grad_z = buffer.narrow(0, 0, count);
      run(EdgeGradientsArgs{given, first, count, {}, output_of(grad_z)});
      const at::Tensor own = rows.defined() ? rows.narrow(0, first, count) : rows;
      if (grad_projection.defined()) {
        const at::Tensor features =
            own.defined() ? gather_rows(edges, own) : edges.narrow(0, first, count);
        total.addmm_(features.t(), grad_z);
      }
      if (grad_edges.defined()) {
        const at::Tensor part = grad_z.mm(operands_[kProjection].t());
        own.defined() ? grad_edges.index_copy_(0, own, part)
                      : grad_edges.narrow(0, first, count).copy_(part);
      }
    }
    if (grad_projection.defined()) {
      grad_projection.view({given.width(), given.edge_dim}).copy_(total.t());
    }
  }

 private:
  static void make_contiguous(at::Tensor& tensor) {
    tensor = tensor.defined() ? tensor.contiguous() : tensor;
  }

  template <typename Args>
  void run(const Args& args) const {
    launch(operands_.pattern.device(), args);
  }

  MessageInputs inputs() const {
    const at::Tensor& sources = operands_[kSources];
    return {.walk = view_of(operands_.pattern),
            .heads = product(operands_.heads()),
            .dim = sources.size(-1),
            .edge_dim = operands_.has(kEdges) ? product(heads_of(operands_[kEdges])) : 0,
            .dtype = dtype_of(sources),
            .slope = operands_.slope,
            .weights = input_of(operands_[kWeights]),
            .y = input_of(operands_[kY]),
            .sources = input_of(sources),
            .targets = input_of(operands_[kTargets]),
            .edges = input_of(operands_[kEdges]),
            .edge_rows = indices_of(operands_.edge_rows),
            .projection = input_of(operands_[kProjection]),
            .extremes = input_of(extremes_),
            .is_y_shared = is_y_shared_};
  }

  /// Without a bend, the gradient of a sum does not depend on the messages.
  MessageInputs inputs_for_gradients() const {
    MessageInputs fewer = inputs();
    if (operands_.slope == 1 && !extremes_.defined()) {
      fewer.targets = fewer.edges = nullptr;
    }
    return fewer;
  }

  MessageOperands operands_;
  at::Tensor extremes_;
  bool is_y_shared_ = false;
};

/// The result, and for an extreme how many messages reach it.
variable_list messages_kernel(const Pattern& pattern, const OptionalTensor& weights,
                              const OptionalTensor& y, const at::Tensor& sources,
                              const OptionalTensor& targets, const OptionalTensor& edges,
                              const OptionalTensor& projection, const OptionalTensor& edge_rows,
                              double slope, int64_t reduce) {
  const MessageOperands operands(pattern, weights, y, sources, targets, edges, projection,
                                 edge_rows, slope);
  const bool is_sum = static_cast<Reduce>(reduce) == Reduce::Sum;
  const at::Tensor out =
      empty_result(y ? operands.entry_sizes() : operands.row_sizes(), sources.options());
  const at::Tensor ties = empty_result(is_sum ? Shape{0} : operands.row_sizes(), sources.options());
  if (!out.is_meta() && sources.size(-1) == 0) {
    out.zero_();
  } else if (!out.is_meta() && out.numel() > 0) {
    const MessageKernels kernels(operands);
    y        ? kernels.scores(out)
    : is_sum ? kernels.sums(out)
             : kernels.extremes(static_cast<Reduce>(reduce) == Reduce::Min, out, ties);
  }
  return {out, ties};
}

variable_list messages_composed(const Pattern& pattern, const OptionalTensor& weights,
                                const OptionalTensor& y, const at::Tensor& sources,
                                const OptionalTensor& targets, const OptionalTensor& edges,
                                const OptionalTensor& projection, const OptionalTensor& edge_rows,
                                double slope, int64_t reduce) {
  const MessageOperands operands(pattern, weights, y, sources, targets, edges, projection,
                                 edge_rows, slope);
  // The backward kernel never follows this form, so nothing reads its ties.
  const bool is_sum = static_cast<Reduce>(reduce) == Reduce::Sum;
  return {operands.composed(static_cast<Reduce>(reduce)),
          at::zeros_symint(is_sum ? Shape{0} : operands.row_sizes(), sources.options())};
}

using MessageGradients = decltype(std::tuple_cat(std::array<at::Tensor, kMessageOperands>()));

/// The derivatives of F by the operands whose bits are in `wanted`, and empty tensors for the rest.
MessageGradients messages_backward_kernel(const Pattern& pattern, const OptionalTensor& weights,
                                          const at::Tensor& y, const at::Tensor& sources,
                                          const OptionalTensor& targets,
                                          const OptionalTensor& edges,
                                          const OptionalTensor& projection,
                                          const OptionalTensor& edge_rows, double slope,
                                          const OptionalTensor& extremes, int64_t wanted) {
  const MessageOperands operands(pattern, weights, y, sources, targets, edges, projection,
                                 edge_rows, slope);
  if (extremes) {
    check_like({operands.name, "extremes"}, *extremes, "X", sources);
    check_sizes({operands.name, "extremes"}, "shape", extremes->sym_sizes(), y.sym_sizes());
  }
  std::array<at::Tensor, kMessageOperands> grads;
  const bool has_work = !y.is_meta() && y.numel() > 0 && pattern.nnz() > 0;
  for (int i = 0; i < kMessageOperands; ++i) {
    if (operands.tensors[i].defined() && (wanted >> i & 1) != 0) {
      grads[i] = empty_result(operands.tensors[i].sym_sizes(), y.options());
      grads[i] = has_work ? grads[i] : grads[i].zero_();
    }
  }
  if (has_work) {
    const MessageKernels kernels(operands, extremes.value_or(at::Tensor()));
    if (grads[kWeights].defined()) {
      kernels.scores(grads[kWeights]);
    }
    kernels.node_gradients(grads[kY], grads[kTargets], grads[kSources]);
    if (grads[kEdges].defined() || grads[kProjection].defined()) {
      kernels.edge_gradients(grads[kEdges], grads[kProjection]);
    }
  }
  for (at::Tensor& grad : grads) {
    grad = grad.defined() ? grad : y.new_empty(0);
  }
  return std::tuple_cat(grads);
}

const PatternOp<decltype(messages_kernel)> messages_op("sparseloom::_messages");
const PatternOp<decltype(messages_backward_kernel)> messages_backward_op(
    "sparseloom::_messages_backward");

struct MessagesFunction : torch::autograd::Function<MessagesFunction> {
  static variable_list forward(AutogradContext* ctx, const Pattern& pattern,
                               const OptionalTensor& weights, const OptionalTensor& y,
                               const at::Tensor& sources, const OptionalTensor& targets,
                               const OptionalTensor& edges, const OptionalTensor& projection,
                               const OptionalTensor& edge_rows, double slope, int64_t reduce) {
    variable_list results = messages_op.below_autograd(pattern, weights, y, sources, targets, edges,
                                                       projection, edge_rows, slope, reduce);
    save_pattern(ctx, pattern);
    ctx->saved_data["slope"] = slope;
    ctx->saved_data["reduce"] = reduce;
    const bool is_sum = static_cast<Reduce>(reduce) == Reduce::Sum;
    variable_list saved;
    for (const OptionalTensor& each :
         {weights, y, {sources}, targets, edges, projection, edge_rows}) {
      saved.push_back(each.value_or(at::Tensor()));
    }
    saved.insert(saved.end(), {is_sum ? at::Tensor() : results[0], results[1]});
    ctx->save_for_backward(saved);
    ctx->mark_non_differentiable({results[1]});
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto& [edge_rows, extremes, ties] = std::tie(saved[6], saved[7], saved[8]);
    const at::Tensor& grad = grads[0];
    const Pattern pattern = saved_pattern(ctx);
    const double slope = ctx->saved_data["slope"].toDouble();
    const auto given = [&](MessageOperand which) { return if_defined(saved[which]); };
    variable_list result;
    if (needs_composed_backward(grad)) {
      MessageOperands operands(pattern, given(kWeights), given(kY), saved[kSources],
                               given(kTargets), given(kEdges), given(kProjection),
                               if_defined(edge_rows), slope);
      result = differentiate(operands.tensors, grad, [&](const variable_list& inputs) {
        operands.tensors = inputs;
        return operands.composed(static_cast<Reduce>(ctx->saved_data["reduce"].toInt()));
      });
    } else {
      int64_t wanted = 0;
      for (int i = 0; i < kMessageOperands; ++i) {
        wanted |= (saved[i].defined() && saved[i].requires_grad() ? 1 : 0) << i;
      }
      // The result's gradient stands in for the operand by which F was differentiated.
      const bool is_scores = saved[kY].defined();
      const at::Tensor y = is_scores ? saved[kY] : extremes.defined() ? grad / ties : grad;
      const MessageGradients found =
          messages_backward_op(pattern, is_scores ? grad : given(kWeights), y, saved[kSources],
                               given(kTargets), given(kEdges), given(kProjection),
                               if_defined(edge_rows), slope, if_defined(extremes), wanted);
      result = std::apply([](const auto&... each) { return variable_list{each...}; }, found);
      for (int i = 0; i < kMessageOperands; ++i) {
        result[i] = (wanted >> i & 1) != 0 ? result[i] : at::Tensor();
      }
    }
    result.insert(result.begin(), at::Tensor());
    result.resize(10);
    return result;
  }
};

}  // namespace

at::Tensor pass_messages(const Pattern& pattern, const at::Tensor& weights, const at::Tensor& y,
                         const Messages& messages, Reduce reduce) {
  const bool needs_order = messages.edges.defined() && !messages.are_edges_sorted;
  const at::Tensor edge_rows = needs_order ? pattern.edge_order() : at::Tensor();
  TORCH_CHECK(!needs_order || edge_rows.defined(), y.defined() ? "message_scores" : "aggregate",
              ": A has no order of edges to match edges to. Make it with from_edge_index, or for ",
              "features in the order of indices(), pass edges=A.with_values(features)");
  return messages_op(pattern, if_defined(weights), if_defined(y), messages.sources,
                     if_defined(messages.targets), if_defined(messages.edges),
                     if_defined(messages.projection), if_defined(edge_rows),
                     messages.negative_slope, static_cast<int64_t>(reduce))[0];
}

#define SPARSELOOM_MESSAGES_SCHEMA                                                          \
  "Tensor sources, Tensor? targets, Tensor? edges, Tensor? projection, Tensor? edge_rows, " \
  "float slope"

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_differentiable_op<messages_op, messages_kernel, messages_composed, MessagesFunction>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor? weights, Tensor? y, " SPARSELOOM_MESSAGES_SCHEMA
                                         ", int reduce) -> Tensor[]");
  define_op<messages_backward_op, messages_backward_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA ", Tensor? weights, Tensor y, " SPARSELOOM_MESSAGES_SCHEMA
                                         ", Tensor? extremes, int wanted) -> "
                                         "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
