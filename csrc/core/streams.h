// A GPU's streams, for tensors that we keep between calls. On the CPU all of this does nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

namespace sparseloom {

/// Keeps the memory, which another stream may have allocated, from being used again before the
/// current stream is done with it. The tensor may be undefined.
void keep_for_current_stream(const at::Tensor& tensor);

/// How far the current stream of a device had come when this was made.
class StreamMark {
 public:
  explicit StreamMark(at::Device device);

  /// If the current stream is another one, has it wait for the mark, and returns true.
  bool follow() const;

 private:
  std::optional<c10::Stream> stream_;
  std::shared_ptr<c10::Event> event_;
};

/// `check`, but it waits only for the current stream.
void check_stream(at::Device device);

/// Whether the current stream is being captured into a graph.
bool is_capturing(at::Device device);

}  // namespace sparseloom
