#include "training/model/memory.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <sparseloom/detail/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace sparseloom::training {
namespace {

double memory_limit(c10::Device device) {
  if (device.is_cuda()) {
    at::globalContext().lazyInitDevice(device.type());
    return static_cast<double>(at::accelerator::getMemoryInfo(device.index()).second);
  }
  double limit = static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * ::sysconf(_SC_PAGESIZE);
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double bytes = 0; std::ifstream(file) >> bytes) {
      limit = std::min(limit, bytes);
    }
  }
  rlimit space{};
  return ::getrlimit(RLIMIT_AS, &space) == 0 ? std::min<double>(limit, space.rlim_cur) : limit;
}

}  // namespace

void check_fits(const Node& culprit, const std::string& what, double bytes,
                const std::string& advice, c10::Device device) {
  if (const double limit = memory_limit(device); bytes > limit) {
    culprit.fail("brings ", what, " to ", format_bytes(bytes), ", but this machine has ",
                 format_bytes(limit), device.is_cuda() ? " of GPU memory; " : " of memory; ",
                 advice);
  }
}

}  // namespace sparseloom::training
