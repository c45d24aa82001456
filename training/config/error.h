// What the trainer says to its user.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace sparseloom::training {

/// Joins whatever a stream can print.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// A mistake in the config, the flags or the data. The executable exits with status 2.
class UserError : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit UserError(const Parts&... parts) : std::runtime_error(concat(parts...)) {}
};

/// Says "note: `message`" on this thread's console, unless that has it already.
void note(const std::string& message);

/// A user's text in quotes, shortened, with its control characters escaped.
std::string quote(std::string_view text);

/// The end of a message about a `word` that is not among `choices`: "; did you mean "x"?" when one
/// is near, and otherwise the choices.
std::string suggest(std::string_view word, const std::vector<std::string>& choices);

}  // namespace sparseloom::training
