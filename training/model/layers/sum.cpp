#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// The sum of dense inputs. One input that is a bag or a sparse matrix is summed row by row.
Forward build_sum(LayerBuilder& layer) {
  if (layer.inputs().size() == 1 && layer.inputs()[0].sparse) {
    return [](const Values& inputs, bool /*training*/) -> Value {
      const at::Tensor& rows = inputs[0].dense;
      const std::optional<CSR>& matrix = inputs[0].sparse;
      return rows.defined() ? matmul(cast_like(*matrix, rows), rows)
                            : sum(*matrix, -1).unsqueeze(-1);
    };
  }
  layer.takes_dense(1);
  layer.takes_equal_shapes();
  return [](const Values& inputs, bool /*training*/) -> Value {
    at::Tensor total = inputs[0].dense;
    for (size_t i = 1; i < inputs.size(); ++i) {
      total = total + inputs[i].dense;
    }
    return total;
  };
}

const LayerType kSumLayer("sum", build_sum);

}  // namespace
}  // namespace sparseloom::training
