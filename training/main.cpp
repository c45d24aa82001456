#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "training/cli/entry.h"

int main(int argc, char** argv) {
  // By default an idle OpenMP thread spins for milliseconds, on a core that the thread it waits for
  // may need. The runtime reads its settings as it is loaded, so the trainer is loaded afterwards.
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) {
    ::setenv("GOMP_SPINCOUNT", "300", /*overwrite=*/0);
  }
  void* library = ::dlopen("libsparseloom_training.so", RTLD_LAZY | RTLD_GLOBAL);
  void* entry = library != nullptr ? ::dlsym(library, "sparseloom_main") : nullptr;
  if (entry == nullptr) {
    std::fprintf(stderr, "sparseloom: %s\n", ::dlerror());
    return 1;
  }
  const int status = reinterpret_cast<decltype(&sparseloom_main)>(entry)(argc, argv);
  // Torch's static destructors would spend a third of a second unregistering its operators.
  std::fflush(nullptr);
  std::_Exit(status);
}
