#include "training/model/device.h"

#include <ATen/Context.h>

#include "training/config/error.h"

namespace sparseloom::training {

int64_t gpu_count() {
#ifdef SPARSELOOM_CUDA
  return at::hasCUDA() ? static_cast<int64_t>(at::getNumGPUs()) : 0;
#else
  return 0;
#endif
}

c10::Device choose_device(const std::string& name, const std::string& origin, int64_t local_rank) {
  if (name == "cpu" || (name == "auto" && gpu_count() == 0)) {
    return at::kCPU;
  }
  const std::string gpu = name == "auto" || name == "cuda" ? concat("cuda:", local_rank) : name;
  for (int64_t index = 0; index < gpu_count(); ++index) {
    if (gpu == concat("cuda:", index)) {
      return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
    }
  }
  if (gpu.starts_with("cuda")) {
    throw UserError(origin, ": there is no device ", quote(gpu), "; this build of sparseloom sees ",
                    gpu_count(), " GPUs");
  }
  throw UserError(origin, ": unknown device ", quote(name), suggest(name, {"auto", "cpu", "cuda"}));
}

}  // namespace sparseloom::training
