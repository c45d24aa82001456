#include "training/train/interrupts.h"

#include <atomic>

namespace sparseloom::training {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

InterruptGuard::InterruptGuard() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  // The handler stays: `timeout` and job schedulers send one signal twice, to process and group.
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, &former_sigint_);
  ::sigaction(SIGTERM, &action, &former_sigterm_);
}

InterruptGuard::~InterruptGuard() {
  ::sigaction(SIGINT, &former_sigint_, nullptr);
  ::sigaction(SIGTERM, &former_sigterm_, nullptr);
  interrupted = false;
}

bool InterruptGuard::was_interrupted() { return interrupted; }

}  // namespace sparseloom::training
