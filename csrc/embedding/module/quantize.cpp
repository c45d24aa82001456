#include <ATen/Functions.h>
#include <sparseloom/embedding.h>

#include "csrc/core/kernel.h"

namespace sparseloom {

QuantizedTable EmbeddingImpl::export_int8(const std::string& name) const {
  const at::Tensor weights = table(name);
  const int64_t rows = weights.size(0);
  const at::TensorOptions floats = weights.options().dtype(at::kFloat);
  QuantizedTable result{at::empty(weights.sizes(), floats.dtype(at::kChar)),
                        at::empty({rows}, floats), at::empty({rows}, floats)};
  // In pieces, so that no temporary has the table's size.
  const int64_t piece = ceil_div(int64_t{1} << 20, weights.size(1));
  for (int64_t first = 0; first < rows; first += piece) {
    const auto part = [&](const at::Tensor& tensor) {
      return tensor.slice(0, first, first + piece);
    };
    const at::Tensor values = part(weights).to(at::kDouble);
    const auto [low, high] = values.aminmax(1);
    const at::Tensor scale = part(result.scale).copy_((high - low) / 255);
    const at::Tensor offset = part(result.offset).copy_(low + 128 * scale);
    TORCH_CHECK(offset.isfinite().all().item<bool>(), "table \"", name,
                "\" cannot be exported as int8, since it holds values that are not finite");
    const at::Tensor steps = (values - offset.unsqueeze(1)) / scale.unsqueeze(1);
    part(result.codes).copy_(steps.nan_to_num_(0, 0, 0).round_().clamp_(-128, 127));
  }
  return result;
}

}  // namespace sparseloom
