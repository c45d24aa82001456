#include "training/model/memory.h"

#include <sparseloom/detail/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace sparseloom::training {

double memory_limit() {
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

void check_fits(const Node& culprit, const std::string& what, double bytes,
                const std::string& advice) {
  if (const double limit = memory_limit(); bytes > limit) {
    culprit.fail("brings ", what, " to ", format_bytes(bytes), ", but this machine has ",
                 format_bytes(limit), " of memory; ", advice);
  }
}

}  // namespace sparseloom::training
