#include "training/cli/command_line.h"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <mutex>

#include "training/config/error.h"

namespace sparseloom::training {
namespace {

std::string spelled(const Flag& flag) {
  return concat("--", flag.name, flag.value != nullptr ? concat(" ", flag.value) : "");
}

std::string usage(const Command& command) {
  std::string text = concat("sparseloom ", command.name);
  if (command.operand != nullptr) {
    text += concat(" ", command.operand);
  }
  for (const Flag& flag : command.flags) {
    text += flag.use == Use::required ? " " + spelled(flag) : " [" + spelled(flag) + "]";
    text += flag.use == Use::repeated ? "..." : "";
  }
  return text;
}

std::string help(const Command& command) {
  std::ostringstream text;
  text << "usage: " << usage(command) << "\n\n" << command.help << "\n\n" << std::left;
  for (const Flag& flag : command.flags) {
    text << "  " << std::setw(20) << spelled(flag) << flag.help << "\n";
  }
  return text.str();
}

std::string help(std::span<const Command> commands) {
  std::ostringstream text;
  text << "usage: sparseloom COMMAND [ARGUMENTS]\n\n" << std::left;
  for (const Command& command : commands) {
    text << "  " << std::setw(12) << command.name << command.help << "\n";
  }
  text << "\n`sparseloom COMMAND --help` lists a command's arguments.";
  return text.str();
}

/// `argv` starts with the command's name. Nothing if it asks for help.
std::optional<Arguments> parse(const Command& command, std::span<char*> argv) {
  const auto mistake = [&](const auto&... parts) {
    return UserError(parts..., "\nusage: ", usage(command));
  };
  constexpr int kFirstFlag = 256;
  std::vector<option> options = {{"help", no_argument, nullptr, 'h'}};
  std::vector<std::string> names;
  for (const Flag& flag : command.flags) {
    options.push_back({flag.name, flag.value != nullptr ? required_argument : no_argument, nullptr,
                       kFirstFlag + static_cast<int>(names.size())});
    names.push_back(concat("--", flag.name));
  }
  options.emplace_back();

  Arguments arguments{.command = command.name};
  std::vector<std::string> operands;
  const auto argc = static_cast<int>(argv.size());
  static std::mutex getopt_mutex;
  const std::scoped_lock lock(getopt_mutex);
  optind = 0;  // Starts afresh in a process that has parsed before.
  for (int code = 0;
       (code = getopt_long(argc, argv.data(), "-:h", options.data(), nullptr)) != -1;) {
    if (code == 'h') {
      return std::nullopt;
    }
    if (code == 1) {
      operands.emplace_back(optarg);
    } else if (code == ':') {
      throw mistake(argv[optind - 1], " needs a value");
    } else if (code == '?' && optopt >= kFirstFlag) {
      throw mistake(names[optopt - kFirstFlag], " takes no value");
    } else if (code == '?') {
      const std::string given =
          optopt != 0 ? concat('-', static_cast<char>(optopt)) : argv[optind - 1];
      throw mistake("unknown flag ", quote(given),
                    suggest(given.substr(0, given.find('=')), names));
    } else {
      const Flag& flag = command.flags[code - kFirstFlag];
      if (flag.use != Use::repeated && arguments.has(flag.name)) {
        throw mistake("--", flag.name, " is given twice");
      }
      arguments.flags.emplace(flag.name, optarg != nullptr ? optarg : "");
    }
  }
  operands.insert(operands.end(), argv.begin() + optind, argv.end());

  const size_t expected = command.operand != nullptr ? 1 : 0;
  if (operands.size() > expected) {
    throw mistake("unexpected argument ", quote(operands[expected]));
  }
  if (operands.size() < expected) {
    throw mistake(command.operand, " is missing");
  }
  for (const Flag& flag : command.flags) {
    if (flag.use == Use::required && !arguments.has(flag.name)) {
      throw mistake(spelled(flag), " is missing");
    }
  }
  arguments.operand = operands.empty() ? "" : operands[0];
  return arguments;
}

}  // namespace

std::string Arguments::value(const std::string& flag, const std::string& fallback) const {
  return has(flag) ? flags.find(flag)->second : fallback;
}

std::vector<std::string> Arguments::values(const std::string& flag) const {
  std::vector<std::string> all;
  for (auto [given, end] = flags.equal_range(flag); given != end; ++given) {
    all.push_back(given->second);
  }
  return all;
}

std::vector<std::string> Arguments::list(const std::string& flag) const {
  std::vector<std::string> all;
  for (const std::string& given : values(flag)) {
    std::istringstream parts(given);
    for (std::string part; std::getline(parts, part, ',');) {
      all.push_back(part);
    }
  }
  return all;
}

int64_t Arguments::positive_integer(const std::string& flag, int64_t fallback) const {
  if (!has(flag)) {
    return fallback;
  }
  const std::string text = value(flag);
  int64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ptr !=
          text.data() + text.size() ||
      number < 1) {
    throw UserError("--", flag, " must be a positive integer, but is ", quote(text));
  }
  return number;
}

void dispatch(std::span<const Command> commands, std::span<char*> argv, const Ranks& ranks,
              std::ostream& out) {
  if (argv.size() < 2) {
    throw UserError("a command is missing\n", help(commands));
  }
  const std::string name = argv[1];
  if (name == "--help" || name == "-h" || name == "help") {
    out << help(commands) << "\n";
    return;
  }
  if (name == "--version") {
    out << "sparseloom " SPARSELOOM_VERSION "\n";
    return;
  }
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (name == command.name) {
      if (std::optional<Arguments> arguments = parse(command, argv.subspan(1))) {
        arguments->ranks = ranks;
        command.run(*arguments, out);
      } else {
        out << help(command);
      }
      return;
    }
    names.emplace_back(command.name);
  }
  throw UserError("unknown command ", quote(name), suggest(name, names));
}

}  // namespace sparseloom::training
