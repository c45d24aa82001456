#include <cstdio>
#include <cstdlib>

#include "training/cli/entry.h"

int main(int argc, char** argv) {
  const int status = sparseloom_main(argc, argv);
  // Torch's static destructors would spend a third of a second unregistering its operators.
  std::fflush(nullptr);
  std::_Exit(status);
}
