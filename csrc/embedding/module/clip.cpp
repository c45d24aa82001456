#include <ATen/Functions.h>
#include <sparseloom/embedding.h>

namespace sparseloom {

at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters,
                           const std::vector<Embedding>& embeddings, double max_norm, double p) {
  TORCH_CHECK(max_norm >= 0, "clip_grad_norm_: max_norm must be at least 0, but is ", max_norm);
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> norms;
  norms.reserve(embeddings.size() + parameters.size());
  std::vector<at::Tensor> gradients;
  for (Embedding embedding : embeddings) {
    norms.push_back(embedding->gradient_norm(p));
  }
  for (const at::Tensor& parameter : parameters) {
    const auto owns = [&](const Embedding& each) { return each->variable().is_same(parameter); };
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined() && gradient.numel() > 0 && std::ranges::none_of(embeddings, owns)) {
      norms.push_back(at::linalg_vector_norm(
          gradient.is_sparse() ? gradient.coalesce().values() : gradient, p));
      gradients.push_back(gradient);
    }
  }
  if (norms.empty()) {
    return at::zeros({});
  }
  for (at::Tensor& norm : norms) {
    norm = norm.to(norms.front().device());
  }
  at::Tensor total = at::linalg_vector_norm(at::stack(norms), p);
  // The same small term as in torch.nn.utils.clip_grad_norm_.
  const at::Tensor factor = ((total + 1e-6).reciprocal() * max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) {
    gradient.mul_(factor.to(gradient.device()));
  }
  for (Embedding embedding : embeddings) {
    embedding->scale_gradients(factor);
  }
  return total;
}

}  // namespace sparseloom
