#include "training/train/interrupts.h"

#include <atomic>

namespace sparseloom::training {
namespace {

std::atomic<bool> owns_signals = false;
std::atomic<bool> interrupted = false;

}  // namespace

void take_over_signals() {
  owns_signals = true;
  // A limit on file size then fails a write as a full disk does, and does not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
}

void ignore_termination() {
  if (owns_signals) {
    std::signal(SIGTERM, SIG_IGN);
  }
}

InterruptGuard::InterruptGuard() {
  if (!owns_signals) {
    return;
  }
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  // The handler stays: `timeout` and job schedulers send one signal twice, to process and group.
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, &former_sigint_);
  ::sigaction(SIGTERM, &action, &former_sigterm_);
}

InterruptGuard::~InterruptGuard() {
  if (owns_signals) {
    ::sigaction(SIGINT, &former_sigint_, nullptr);
    ::sigaction(SIGTERM, &former_sigterm_, nullptr);
  }
  interrupted = false;
}

bool InterruptGuard::was_interrupted() { return interrupted || Console::current().wants_stop(); }

}  // namespace sparseloom::training
