#include <torch/library.h>

// Each op adds its own schema, in its own file.
TORCH_LIBRARY(sparseloom, library) { library.set_python_module("sparseloom._library"); }
