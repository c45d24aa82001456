#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "training/cli/entry.h"

int main(int argc, char** argv) {
  // By default an idle OpenMP thread spins for milliseconds. On a busy machine that keeps the
  // thread which it waits for from running, and can cost thirtyfold.
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) {
    setenv("GOMP_SPINCOUNT", "2000", /*replace=*/0);
  }
  // Loaded only now, since OpenMP reads its settings as it is loaded.
  void* library = dlopen("libsparseloom_training.so", RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) {
    std::fprintf(stderr, "sparseloom: %s\n", dlerror());
    return 1;
  }
  reinterpret_cast<decltype(&sparseloom_own_process)>(dlsym(library, "sparseloom_own_process"))();
  const int status =
      reinterpret_cast<decltype(&sparseloom_main)>(dlsym(library, "sparseloom_main"))(argc, argv);
  // Torch's static destructors would spend a third of a second unregistering its operators.
  std::fflush(nullptr);
  std::_Exit(status);
}
