#include "csrc/core/streams.h"

#include "csrc/core/cuda/runtime.h"

namespace sparseloom {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

}  // namespace

void keep_for_current_stream(const at::Tensor& tensor) {
  if (tensor.defined() && tensor.is_cuda()) {
    c10::impl::getDeviceGuardImpl(at::kCUDA)->recordDataPtrOnStream(
        tensor.storage().data_ptr(), current_stream(tensor.device()));
  }
}

StreamMark::StreamMark(at::Device device) {
  if (device.is_cuda()) {
    event_ = std::make_shared<c10::Event>(device.type());
    event_->record(stream_.emplace(current_stream(device)));
  }
}

bool StreamMark::follow() const {
  const bool differs = stream_ && *stream_ != current_stream(stream_->device());
  if (differs) {
    event_->block(current_stream(stream_->device()));
  }
  return differs;
}

void check_stream([[maybe_unused]] at::Device device) {
#ifdef SPARSELOOM_CUDA
  if (device.is_cuda()) {
    cuda::wait_for_stream_and_raise(device);
  }
#endif
}

bool is_capturing([[maybe_unused]] at::Device device) {
#ifdef SPARSELOOM_CUDA
  return device.is_cuda() && cuda::is_capturing(device);
#else
  return false;
#endif
}

}  // namespace sparseloom
