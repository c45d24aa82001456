// Parses arguments and prints help from one table of commands.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "training/io/tables/table.h"
#include "training/io/tables/table_writer.h"
#include "training/model/ranks.h"

namespace sparseloom::training {

enum class Use { optional, required, repeated };

struct Flag {
  const char* name;
  /// What the help calls the flag's value; null if it takes none.
  const char* value;
  const char* help;
  Use use = Use::optional;
};

struct Arguments {
  std::string command;
  std::string operand;
  std::multimap<std::string, std::string> flags;
  /// For a caller in this process: the flags whose rows are in memory, and where to put the output.
  std::map<std::string, Input> tables;
  std::vector<OutputColumn>* output = nullptr;
  Ranks ranks;  ///< that run the command together

  bool has(const std::string& flag) const { return flags.contains(flag); }
  std::string value(const std::string& flag, const std::string& fallback = "") const;
  std::vector<std::string> values(const std::string& flag) const;
  /// The values of a repeated flag, each split at its commas.
  std::vector<std::string> list(const std::string& flag) const;
  Input input(const std::string& flag) const {
    return tables.contains(flag) ? tables.at(flag) : value(flag);
  }
  int64_t positive_integer(const std::string& flag, int64_t fallback) const;
};

struct Command {
  const char* name;
  /// What the help calls the one positional argument; null if there is none.
  const char* operand;
  const char* help;
  std::vector<Flag> flags;
  void (*run)(const Arguments&, std::ostream& out);
};

/// Runs the command that `argv` names, or prints the help that it asks for.
void dispatch(std::span<const Command> commands, std::span<char*> argv, const Ranks& ranks,
              std::ostream& out);

}  // namespace sparseloom::training
