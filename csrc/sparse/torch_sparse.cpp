// Conversions to and from torch.sparse tensors, whose gradients stay sparse, and the ops that take
// COO tensors of any rank.
#include "csrc/core/op.h"
#include "csrc/sparse/coo.h"
#include "csrc/sparse/entries.h"
#include "csrc/sparse/factor.h"
#include "csrc/sparse/pattern_op.h"
#include "csrc/sparse/union.h"

namespace sparseloom {
namespace {

at::Tensor make_coo(const at::Tensor& indices, const at::Tensor& values,
                    c10::SymIntArrayRef sizes) {
  return at::_sparse_coo_tensor_unsafe_symint(indices, values, sizes,
                                              values.options().layout(at::kSparse),
                                              /*is_coalesced=*/true);
}

// These two are each other's derivative. Torch's own pair silently loses second derivatives.
struct ToTorchCoo : torch::autograd::Function<ToTorchCoo> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& indices,
                            const at::Tensor& values, c10::SymIntArrayRef sizes) {
    ctx->save_for_backward({indices});
    return make_coo(indices, values, sizes);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads);
};

struct TorchCooValues : torch::autograd::Function<TorchCooValues> {
  /// The elements of `sparse` at the sorted, unique `indices`.
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& indices,
                            const at::Tensor& sparse) {
    ctx->save_for_backward({indices});
    ctx->saved_data["sizes"] = sparse.sym_sizes();
    const at::Tensor stored = sparse.coalesce();
    if (stored._indices().equal(indices)) {
      return stored._values().clone();
    }
    const at::Tensor zeros =
        stored._values().new_zeros_symint(concat(indices.sym_size(1), heads_of(stored._values())));
    return stored.sparse_mask(make_coo(indices, zeros, sparse.sym_sizes())).coalesce()._values();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const std::vector<c10::SymInt> sizes = ctx->saved_data["sizes"].toSymIntVector();
    return {{},
            ToTorchCoo::apply(ctx->get_saved_variables()[0], grads[0], c10::SymIntArrayRef(sizes))};
  }
};

variable_list ToTorchCoo::backward(AutogradContext* ctx, const variable_list& grads) {
  const at::Tensor indices = ctx->get_saved_variables()[0];
  const at::Tensor& grad = grads[0];
  return {
      {},
      grad.is_sparse() ? TorchCooValues::apply(indices, grad) : grad.index(as_index_list(indices)),
      {}};
}

Coo coo_of(const at::Tensor& sparse) {
  TORCH_CHECK(sparse.is_sparse(), "expected a torch.sparse_coo tensor, but got layout ",
              sparse.layout());
  const at::Tensor coalesced = sparse.coalesce();
  const at::Tensor indices = coalesced._indices().clone();
  return {indices.t(), TorchCooValues::apply(indices, coalesced),
          concat(sparse.sym_sizes().slice(0, sparse.sparse_dim()), {})};
}

at::Tensor tensor_of(const Coo& coo) {
  const Shape sizes = concat(coo.shape, heads_of(coo.values));
  return ToTorchCoo::apply(coo.indices.t().contiguous(), coo.values, c10::SymIntArrayRef(sizes));
}

/// The elements of a dense or sparse `tensor` at the pattern's entries.
at::Tensor values_at(const Pattern& pattern, const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided) {
    return tensor.index(as_index_list(pattern.indices()));
  }
  const CSR stored = CSR::from_torch(tensor);
  const Intersection shared = intersection_of("to_torch", pattern, stored.pattern());
  return sum_by(stored.values().index_select(0, shared.b_positions), shared.a_positions,
                pattern.nnz());
}

// Torch's own derivatives of building a CSR tensor, and of taking its values, go through a dense
// matrix or do not know batches.
struct ToTorchCsr : torch::autograd::Function<ToTorchCsr> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern,
                            const at::Tensor& values) {
    save_pattern(ctx, pattern);
    at::Tensor crow = pattern.crow();
    at::Tensor col = pattern.col();
    at::Tensor entries = values.clone(at::MemoryFormat::Contiguous);
    if (pattern.is_batched()) {
      const int64_t batch = pattern.shape()[0];
      const int64_t rows = pattern.shape()[1];
      const int64_t each = batch == 0 ? 0 : pattern.nnz() / batch;
      crow = crow.as_strided({batch, rows + 1}, {rows, 1});
      crow = crow - crow.narrow(1, 0, 1);
      TORCH_CHECK((crow.select(1, rows) == each).all().item<bool>(),
                  "to_torch: torch.sparse_csr cannot hold a batch whose matrices differ in their "
                  "number of entries; use torch.sparse_coo or sl.CSR");
      col = col.view({batch, each});
      entries = entries.unflatten(0, {batch, each});
    }
    const Shape sizes = concat(pattern.sym_shape(), heads_of(values));
    return at::_sparse_csr_tensor_unsafe(crow, col, entries, C10_AS_INTARRAYREF_SLOW(sizes),
                                         values.options().layout(at::kSparseCsr));
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return {{}, values_at(saved_pattern(ctx), grads[0])};
  }
};

struct TorchCsrValues : torch::autograd::Function<TorchCsrValues> {
  static at::Tensor forward(AutogradContext* ctx, const Pattern& pattern,
                            const at::Tensor& sparse) {
    save_pattern(ctx, pattern);
    return sparse.values().flatten(0, pattern.is_batched() ? 1 : 0).clone();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    // Autograd adds up gradients, and torch adds CSR tensors wrongly if they have a batch or heads.
    const CSR grad(saved_pattern(ctx), grads[0]);
    const bool is_plain_matrix = !grad.pattern().is_batched() && grad.values().dim() == 1;
    return {{}, grad.to_torch(is_plain_matrix ? at::kSparseCsr : at::kSparse)};
  }
};

Pattern pattern_of_torch_csr(const at::Tensor& sparse, c10::SymIntArrayRef shape) {
  const at::Tensor crow = sparse.crow_indices();
  const at::Tensor col = sparse.col_indices();
  if (crow.dim() == 1) {
    return Pattern::from_symint(crow, col, shape);
  }
  const at::Tensor starts = at::arange(crow.size(0) + 1, crow.options()) * col.size(1);
  const at::Tensor offsets = crow.slice(1, 0, -1) + starts.slice(0, 0, -1).unsqueeze(1);
  return Pattern::from_symint(at::cat({offsets.flatten(), starts.slice(0, -1)}), col.flatten(),
                              shape);
}

at::Tensor coo_softmax(const at::Tensor& a, int64_t dim, bool log) {
  return tensor_of(softmax(coo_of(a), dim, log));
}

at::Tensor coo_mul(const at::Tensor& a, const at::Tensor& b) {
  return tensor_of(b.is_sparse() ? mul(coo_of(a), coo_of(b)) : mul(coo_of(a), b));
}

at::Tensor coo_add(const at::Tensor& a, const at::Tensor& b, const at::Tensor& alpha,
                   const at::Tensor& beta) {
  return tensor_of(merge({"add", MergeOp::Add, alpha, beta}, coo_of(a), coo_of(b)));
}

at::Tensor coo_maximum(const at::Tensor& a, const at::Tensor& b) {
  return tensor_of(merge({"maximum", MergeOp::Maximum}, coo_of(a), coo_of(b)));
}

at::Tensor coo_minimum(const at::Tensor& a, const at::Tensor& b) {
  return tensor_of(merge({"minimum", MergeOp::Minimum}, coo_of(a), coo_of(b)));
}

}  // namespace

CSR CSR::from_torch(const at::Tensor& sparse) {
  TORCH_CHECK(
      sparse.is_sparse() || sparse.layout() == at::kSparseCsr,
      "from_torch: the tensor must be torch.sparse_coo or torch.sparse_csr, but has layout ",
      sparse.layout());
  const c10::SymIntArrayRef shape = sparse.sym_sizes().slice(0, sparse.dim() - sparse.dense_dim());
  TORCH_CHECK(shape.size() == 2 || shape.size() == 3,
              "from_torch: the tensor must have the sparse shape (M, N) or (B, M, N), but has ",
              shape);
  if (sparse.is_sparse()) {
    const Coo coo = coo_of(sparse);
    return from_coo_symint(coo.indices.t(), coo.values, shape);
  }
  const Pattern pattern = pattern_of_torch_csr(sparse, shape);
  return {pattern, TorchCsrValues::apply(pattern, sparse)};
}

at::Tensor CSR::to_torch(std::optional<at::Layout> layout) const {
  if (pattern_.has_repeats()) {
    return coalesce().to_torch(layout);
  }
  const at::Layout chosen = layout.value_or(pattern_.is_batched() ? at::kSparse : at::kSparseCsr);
  TORCH_CHECK(chosen == at::kSparse || chosen == at::kSparseCsr,
              "to_torch: layout must be torch.sparse_coo or torch.sparse_csr, but is ", chosen);
  return chosen == at::kSparse
             ? tensor_of({indices().t(), values_, concat(pattern_.sym_shape(), {})})
             : ToTorchCsr::apply(pattern_, values_);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_composite_op(library, "_coo_softmax", "(Tensor a, int dim, bool log) -> Tensor",
                      coo_softmax);
  define_composite_op(library, "_coo_mul", "(Tensor a, Tensor b) -> Tensor", coo_mul);
  define_composite_op(library, "_coo_add",
                      "(Tensor a, Tensor b, Tensor alpha, Tensor beta) -> Tensor", coo_add);
  define_composite_op(library, "_coo_maximum", "(Tensor a, Tensor b) -> Tensor", coo_maximum);
  define_composite_op(library, "_coo_minimum", "(Tensor a, Tensor b) -> Tensor", coo_minimum);
}

}  // namespace sparseloom
