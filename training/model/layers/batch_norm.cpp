#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

/// Standardises each column over the batch in training, and by running averages afterwards.
Forward build_batch_norm(LayerBuilder& layer) {
  layer.takes({Kind::kDense});
  const int64_t width = layer.inputs()[0].dense.size(1);
  const double momentum = layer["momentum"].number_or(0.1, 0, 1);
  const Parameter gain = layer.parameter("gain", {width}, 1);
  const Parameter bias = layer.parameter("bias", {width}, 0);
  const at::Tensor mean = layer.buffer("mean", {width}, 0);
  const at::Tensor variance = layer.buffer("variance", {width}, 1);
  return [=](const Values& inputs, bool training) -> Value {
    const at::Tensor x = inputs[0].dense.to(at::kFloat);
    // An epoch may end with a batch of one row, which has no variance.
    return at::batch_norm(x, *gain, *bias, mean, variance, training && x.size(0) > 1, momentum,
                          /*eps=*/1e-5, /*cudnn_enabled=*/false);
  };
}

const LayerType kBatchNormLayer("batch_norm", build_batch_norm, {"momentum"});

}  // namespace
}  // namespace sparseloom::training
