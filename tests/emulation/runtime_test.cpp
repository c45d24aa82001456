// How the host raises deferred faults, against the stand-ins for CUDA and for torch's streams.
#include "csrc/core/cuda/runtime.h"

#include "arrays.h"
#include "context.h"
#include "csrc/sparse/sum_kernel.h"

namespace sparseloom {

// The real one comes with the ops, which are not linked here.
std::string describe(const Fault& fault) { return "has " + std::to_string(fault.value); }

namespace testing {
namespace {

constexpr float kUntouched = -1;

c10::Device gpu(c10::DeviceIndex index) { return {c10::kCUDA, index}; }

template <typename Args>
void launch_on(c10::Device device, const Args& args) {
  cuda::with_context(device, [&](CudaContext& context) {
    EXPECT_EQ(context.stream, &emulation::streams[device.index()]);
    run_cuda(args, context);
  });
}

void check_start(c10::Device device, const std::string& subject, int64_t start) {
  launch_on(device, CheckOffsetsArgs{{&start, true}, 0, 0, cuda::fault_slot(device, subject)});
}

/// Sums a row of ones that is long enough to need scratch memory.
float sum_ones(c10::Device device) {
  const std::vector<float> ones(2000, 1);
  const int64_t crow[] = {0, 2000};
  float sum = kUntouched;
  launch_on(device, SumArgs{{crow, true}, {}, 1, 2000, 1, Dtype::Float32, ones.data(), &sum});
  return sum;
}

template <typename Call>
void expect_error(const std::string& start, const Call& call) {
  try {
    call();
    ADD_FAILURE() << "nothing was raised";
  } catch (const c10::Error& error) {
    EXPECT_EQ(error.msg().substr(0, start.size()), start);
  }
}

TEST(Runtime, CaptureNeitherWaitsNorRaises) {
  emulation::capturing = true;
  check_start(gpu(1), "captured: crow", 3);
  EXPECT_EQ(sum_ones(gpu(1)), kUntouched);
  emulation::capturing = false;
  expect_error("captured: crow has 3", [] { cuda::wait_and_raise(std::nullopt); });
}

TEST(Runtime, GoodIndicesNeverWait) {
  const int waits = emulation::device_waits;
  for (int i = 0; i < 1100; ++i) {
    check_start(gpu(0), "subject " + std::to_string(i), 0);
  }
  EXPECT_EQ(sum_ones(gpu(0)), 2000);
  EXPECT_EQ(emulation::device_waits, waits);
}

TEST(Runtime, ALaterCallRaisesOnce) {
  for (const int64_t start : {5, 6}) {
    check_start(gpu(0), "add: a_crow", start);
    expect_error("add: a_crow has " + std::to_string(start), [] { sum_ones(gpu(0)); });
    EXPECT_EQ(sum_ones(gpu(0)), 2000);
  }
}

TEST(Runtime, DevicesHaveTheirOwnFlags) {
  check_start(gpu(1), "mul: crow", 7);
  EXPECT_EQ(sum_ones(gpu(0)), 2000);
  cuda::wait_and_raise(gpu(0));
  expect_error("mul: crow has 7", [] { cuda::wait_and_raise(gpu(1)); });
  EXPECT_EQ(emulation::device, 0);
}

TEST(RuntimeDeathTest, AForkedChildLeavesTheGpuAlone) {
  sum_ones(gpu(0));
  const auto count_waits = [] {
    emulation::device_waits = 0;
    cuda::wait_and_raise(std::nullopt);
    std::_Exit(emulation::device_waits);
  };
  EXPECT_EXIT(count_waits(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace testing
}  // namespace sparseloom
