// Where a command's messages go, and how its caller stops it.
#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

namespace sparseloom::training {

struct Interrupted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Console {
 public:
  using Print = std::function<void(const std::string&)>;

  /// Makes a console the one of this thread, while it lives.
  class Scope {
   public:
    explicit Scope(Console& console);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Console* former_;
  };

  /// Standard error.
  Console();
  /// An empty `print` says nothing.
  explicit Console(Print print, std::function<bool()> wants_stop = {})
      : print_(std::move(print)), wants_stop_(std::move(wants_stop)) {}

  static Console& current();

  /// Any thread may call these.
  void say(const std::string& text);
  void say_once(const std::string& text);
  bool wants_stop() const { return wants_stop_ && wants_stop_(); }
  /// For work that has nothing to save first.
  void stop_if_wanted() const;

  bool is_terminal() const { return is_terminal_; }

 private:
  Print print_;
  std::function<bool()> wants_stop_;
  bool is_terminal_ = false;
  std::recursive_mutex mutex_;
  std::set<std::string> said_;
};

inline void say(const std::string& text) { Console::current().say(text); }

}  // namespace sparseloom::training
