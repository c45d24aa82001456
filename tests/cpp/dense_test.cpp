#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <sparseloom/core/launch.h>
#include <sparseloom/dense/fused_linear_kernel.h>

namespace sparseloom {
namespace {

float* floats_of(const at::Tensor& tensor) { return tensor.data_ptr<float>(); }

void expect_like_torch(LinearShape shape, bool rectifies, int64_t parts) {
  const at::Tensor x = at::randn({shape.rows, shape.inputs});
  const at::Tensor weight = at::randn({shape.outputs, shape.inputs});
  const at::Tensor bias = at::randn({shape.outputs});
  const at::Tensor out = at::full({shape.rows, shape.outputs}, NAN);
  launch_on_cpu(FusedLinearArgs{shape, floats_of(x), floats_of(weight), floats_of(bias), rectifies,
                                floats_of(out)});
  const at::Tensor linear = at::linear(x, weight, bias);
  EXPECT_TRUE(out.allclose(rectifies ? linear.relu() : linear, 1e-4, 1e-4));

  const at::Tensor upstream = at::randn_like(out);
  const at::Tensor grad_x = at::full_like(x, NAN);
  const at::Tensor grad_weights = at::full({parts, shape.outputs, shape.inputs}, NAN);
  const at::Tensor grad_biases = at::full({parts, shape.outputs}, NAN);
  launch_on_cpu(FusedLinearBackwardArgs{shape, floats_of(x), floats_of(weight),
                                        rectifies ? floats_of(out) : nullptr, floats_of(upstream),
                                        floats_of(grad_x), parts, floats_of(grad_weights),
                                        floats_of(grad_biases)});
  const at::Tensor passed = rectifies ? upstream * (out > 0) : upstream;
  EXPECT_TRUE(grad_x.allclose(passed.mm(weight), 1e-4, 1e-4));
  EXPECT_TRUE(grad_weights.sum(0).allclose(passed.t().mm(x), 1e-4, 1e-4));
  EXPECT_TRUE(grad_biases.sum(0).allclose(passed.sum(0), 1e-4, 1e-4));
}

TEST(FusedLinear, MatchesTorchAroundTheEdgesOfItsTiles) {
  at::manual_seed(0);
  for (const int64_t rows : {0, 1, 7, 131}) {
    for (const int64_t inputs : {1, 16, 65, 129}) {
      for (const int64_t outputs : {1, 17, 64, 70, 150}) {
        SCOPED_TRACE(c10::str(rows, " x ", inputs, " to ", outputs));
        expect_like_torch({rows, inputs, outputs}, /*rectifies=*/false, /*parts=*/1);
        expect_like_torch({rows, inputs, outputs}, /*rectifies=*/true, /*parts=*/2);
      }
    }
  }
}

}  // namespace
}  // namespace sparseloom
