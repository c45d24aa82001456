#include "training/cli/entry.h"

int main(int argc, char** argv) { return sparseloom_main(argc, argv); }
