#include "training/config/console.h"

#include <unistd.h>

#include <iostream>
#include <utility>

namespace sparseloom::training {
namespace {

thread_local Console* current_console = nullptr;

}  // namespace

Console::Scope::Scope(Console& console) : former_(std::exchange(current_console, &console)) {}

Console::Scope::~Scope() { current_console = former_; }

Console::Console()
    : print_([](const std::string& text) { std::cerr << text; }),
      is_terminal_(::isatty(STDERR_FILENO) != 0) {}

Console& Console::current() {
  static Console standard_error;
  return current_console != nullptr ? *current_console : standard_error;
}

void Console::say(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (print_) {
    print_(text);
  }
}

void Console::say_once(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (said_.insert(text).second) {
    say(text);
  }
}

void Console::stop_if_wanted() const {
  if (wants_stop()) {
    throw Interrupted("interrupted");
  }
}

}  // namespace sparseloom::training
