#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// One input times `factor`, which may be learned, or two inputs element by element. A sparse
/// matrix may be multiplied by another, or by a dense column that scales its rows.
Forward build_mul(LayerBuilder& layer) {
  if (layer.inputs().size() == 1) {
    const double initial = layer["factor"].required().number();
    const Parameter learned =
        layer["learn"].boolean_or(false) ? layer.parameter("factor", {1}, initial) : nullptr;
    return [=](const Values& inputs, bool /*training*/) -> Value {
      const at::Tensor factor = learned ? learned->squeeze() : at::scalar_tensor(initial);
      if (inputs[0].kind() == Kind::kSparse) {
        const CSR& a = *inputs[0].sparse;
        return learned ? mul(a, factor.to(a.values().scalar_type())) : mul(a, initial);
      }
      return inputs[0].map([&](const at::Tensor& x) { return x * factor; });
    };
  }

  for (const char* key : {"factor", "learn"}) {
    if (layer[key]) {
      layer[key].fail("applies only when mul has one input");
    }
  }
  const Value& first = layer.inputs()[0];
  const Value& second = layer.inputs()[1];
  if (!first.sparse) {
    layer.takes({Kind::kDense, Kind::kDense});
    layer.takes_equal_shapes();
  } else {
    layer.takes({Kind::kSparse, second.sparse ? Kind::kSparse : Kind::kDense});
    if (!second.sparse && second.dense.numel() != second.dense.size(0)) {
      layer.refuse_inputs("scales a sparse matrix by one dense column");
    }
  }
  return [](const Values& inputs, bool /*training*/) -> Value {
    if (!inputs[0].sparse) {
      return inputs[0].dense * inputs[1].dense;
    }
    const CSR& a = *inputs[0].sparse;
    return inputs[1].sparse ? mul(a, cast_like(*inputs[1].sparse, a.values()))
                            : mul(a, inputs[1].dense.flatten(1).to(a.values().scalar_type()));
  };
}

const LayerType kMulLayer("mul", build_mul, {"factor", "learn"});

}  // namespace
}  // namespace sparseloom::training
